"""The ELF editor: an edit as byte ranges (`plan`), and a check of the result (`verify`)."""
