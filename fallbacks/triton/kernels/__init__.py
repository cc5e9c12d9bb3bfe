"""Device code that every Triton backend compiles."""
