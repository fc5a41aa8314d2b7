"""The GPU driver, the GPUs, and the GPU code in libraries."""
