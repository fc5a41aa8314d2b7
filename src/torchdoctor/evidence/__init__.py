"""Facts that take a search: other copies of a library, and who packaged a file."""
