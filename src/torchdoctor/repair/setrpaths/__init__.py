"""The job of the Alliance's setrpaths.sh, done through the same transaction as `fix`."""
