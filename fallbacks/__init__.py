"""Our own kernels: Triton, native C++ and plain torch."""
