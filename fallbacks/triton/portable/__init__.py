"""Kernels in plain Triton, for every GPU and the interpreter."""
