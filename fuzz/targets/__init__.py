"""One file to a target. Each has a function `parsers(build)`, which yields `Parser` values."""
