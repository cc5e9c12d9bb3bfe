"""Softmax attention over keys that arrive a block at a time."""

import math

import torch
from torch import Tensor

from attn_hal.hal.ops import Request


def block_elements(device: torch.device) -> int:
    """How large one temporary may be: near the caches' size on a CPU, enough to hide launches on an accelerator."""
    return 2**20 if device.type == "cpu" else 2**24


def working_dtype(query: Tensor) -> torch.dtype:
    """Wider than the query, so that the result is rounded just once. Only some devices have float64."""
    has_float64 = query.device.type in ("cpu", "cuda")
    return torch.float64 if query.dtype == torch.float32 and has_float64 else torch.float32


class OnlineSoftmax:
    """The running result for a batch of query rows."""

    def __init__(self, rows: tuple[int, ...], dim_v: int, query: Tensor) -> None:
        self.row_max = query.new_full((*rows, 1), -math.inf, dtype=working_dtype(query))
        self.row_sum = torch.zeros_like(self.row_max)
        self.acc = self.row_max.new_zeros((*rows, dim_v))

    def add(self, scores: Tensor, values: Tensor) -> None:
        """Take in (..., rows, keys) scores, which it overwrites, and (..., keys, dim_v) values."""
        row_max = torch.maximum(self.row_max, scores.amax(-1, keepdim=True))
        shift = _zero_where_empty(row_max)
        p, alpha = scores.sub_(shift).exp_(), (self.row_max - shift).exp_()
        self.row_sum.mul_(alpha).add_(p.sum(-1, keepdim=True))
        self.acc.mul_(alpha).add_(p @ values)
        self.row_max = row_max

    def result(self, request: Request, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """(out, lse) in the request's conventions. `sinks` broadcast against (..., rows, 1)."""
        shift, empty = _zero_where_empty(self.row_max), self.row_sum == 0
        lse = shift + self.row_sum.log()
        denominator = self.row_sum if sinks is None else self.row_sum + (sinks - shift).exp()
        out = self.acc / denominator.masked_fill(empty, 1)
        if sinks is not None and request.sinks_in_lse:
            lse = torch.logaddexp(lse, sinks)
        lse.masked_fill_(lse == -math.inf, request.empty_lse)
        return out, (lse[..., 0] * lse_unit(request)).float()


def lse_unit(request: Request) -> float:
    return math.log2(math.e) if request.log2_lse else 1


def _zero_where_empty(row_max: Tensor) -> Tensor:
    return row_max.masked_fill(row_max == -math.inf, 0)
