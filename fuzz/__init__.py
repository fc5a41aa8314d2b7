"""Feeds damaged input to every parser. See docs/bad-input.md."""
