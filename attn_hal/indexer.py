"""In place of DeepGEMM's indexer functions and the engines' top-k kernels. See docs/sparse.md for the rules."""

from attn_hal.dialects.indexer import *  # noqa: F403
from attn_hal.dialects.indexer import __all__ as __all__
