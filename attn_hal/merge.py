"""Combines attention results over disjoint sets of keys."""

from attn_hal.dialects.merge import merge_state, merge_state_v2

__all__ = ["merge_state", "merge_state_v2"]
