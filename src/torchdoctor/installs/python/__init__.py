"""PyTorch: its environment, its import sequence and its extensions."""
