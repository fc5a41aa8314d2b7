"""Finds out why a torch install will not load on Linux, and repairs it."""

__version__ = "0.1.0"
