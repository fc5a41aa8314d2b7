"""`make zipapp`: torchdoctor and its dependencies as one file. `inside/` is what starts it."""
