"""C++ kernels for the CPU: AMX, AVX-512, AVX2 or portable vectors, chosen at run time. See docs/cpu.md."""

from attn_hal.fallbacks.native.provider import NativeProvider

__all__ = ["NativeProvider"]
