"""glibc's dynamic loader as a model. Knows nothing of torch."""
