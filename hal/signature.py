"""Moved: import from attn_hal.hal.ops and attn_hal.hal.tensors."""

from attn_hal.hal.ops import *  # noqa: F403
from attn_hal.hal.ops import Feature
from attn_hal.hal.tensors import is_aligned as is_aligned

FA4_FEATURES = frozenset({Feature.SCORE_MOD, Feature.MASK_MOD, Feature.AUX_TENSORS})
