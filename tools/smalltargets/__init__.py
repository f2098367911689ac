"""Image reading, data set formats and official scoring for small-target benchmarks. Imports no torch."""
