"""Findings to a plan, a plan to an all-or-nothing change, and undo."""
