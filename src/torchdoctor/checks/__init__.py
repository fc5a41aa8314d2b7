"""From a modelled process to findings. No I/O of its own."""
