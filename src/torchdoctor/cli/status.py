"""Exit statuses, besides 0."""

ERRORS_FOUND = 1
COULD_NOT_RUN = 2
