"""Bytes to facts, and edits to byte ranges. Knows nothing of search paths or torch."""
