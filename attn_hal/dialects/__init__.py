"""Other packages' functions: their signatures and conventions, spelled as requests, and nothing else."""
