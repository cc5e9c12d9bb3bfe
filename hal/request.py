"""Moved: import from attn_hal.hal.ops, attn_hal.hal.tensors and attn_hal.hal.formats."""

from attn_hal.hal.formats import V32
from attn_hal.hal.ops import *  # noqa: F403
from attn_hal.hal.tensors import *  # noqa: F403

PACKED_LATENT, PACKED_SCALE_GROUP, PACKED_ROPE = V32.latent, V32.group, V32.rope
PACKED_ROPE_OFFSET, PACKED_TOKEN_BYTES = V32.rope_offset, V32.token_bytes
