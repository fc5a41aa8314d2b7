"""Values that every layer shares, the view of the file system, and the rule files."""
