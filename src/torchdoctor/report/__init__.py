"""Values to text, JSON, ldd lines and dot."""
