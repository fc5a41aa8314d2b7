"""Facts about a machine, as serialisable values."""
