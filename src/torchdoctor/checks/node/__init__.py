"""Checks of an install against the node that a job runs on."""
