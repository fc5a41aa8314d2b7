"""`make bench`: torchdoctor beside its peers, as whole processes. See docs/benchmarks.md."""
