"""sgl-kernel's functions that combine attention results over disjoint sets of keys."""

import torch
from torch import Tensor

from attn_hal.dialects.arguments import require_tensor
from attn_hal.hal.dispatch import dispatch
from attn_hal.hal.ops import MergeRequest


def merge_state(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_merged: Tensor | None = None, s_merged: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merge two (T, H, D) outputs by their (T, H) base-2 LSEs. An infinite LSE marks an empty row."""
    return _merge(v_a, s_a, v_b, s_b, v_merged, s_merged, base2=True)


def merge_state_v2(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_merged: Tensor | None = None, s_merged: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merge two (T, H, D) outputs by their (T, H) base-e LSEs. An infinite LSE marks an empty row."""
    return _merge(v_a, s_a, v_b, s_b, v_merged, s_merged, base2=False)


def _merge(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, v_merged: Tensor | None, s_merged: Tensor | None, base2: bool
) -> tuple[Tensor, Tensor]:
    require_tensor("v_a", v_a)
    require_tensor("s_a", s_a)
    if v_merged is None:
        v_merged = v_a.new_empty(v_a.shape)
    if s_merged is None:
        s_merged = v_a.new_empty(v_a.shape[:2], dtype=torch.float32)
    dispatch(MergeRequest(v_a, s_a, v_b, s_b, v_merged, s_merged, base2))
    return v_merged, s_merged
