"""Combines two partial results by their LSEs."""

import math

import torch
from torch import Tensor

from attn_hal.hal.ops import MergeRequest


def merge(request: MergeRequest) -> tuple[Tensor, Tensor]:
    exp, log = (torch.exp2, torch.log2) if request.base2 else (torch.exp, torch.log)
    lse = torch.stack([request.s_a.float(), request.s_b.float()])[..., None]
    empty = lse.isinf()
    lse = lse.masked_fill(empty, -math.inf)
    shift = lse.amax(0).masked_fill(empty.all(0), 0)
    weights = exp(lse - shift)
    total = weights.sum(0)
    # An empty side's values may be anything, NaN included.
    shares = torch.stack([request.v_a, request.v_b]).float() * (weights / total)
    request.v_merged.copy_(shares.masked_fill_(empty, 0).sum(0))
    request.s_merged.copy_((shift + log(total))[..., 0])
    return request.v_merged, request.s_merged
