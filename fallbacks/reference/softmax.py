"""Softmax attention over keys that arrive a block at a time."""

import math

import torch
from torch import Tensor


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
        self.peak = query.new_full((*rows, 1), -math.inf, dtype=working_dtype(query))
        self.total = torch.zeros_like(self.peak)
        self.weighted = self.peak.new_zeros((*rows, dim_v))

    def add(self, scores: Tensor, values: Tensor) -> None:
        """Take in (..., rows, keys) scores, which it overwrites, and (..., keys, dim_v) values."""
        peak = torch.maximum(self.peak, scores.amax(-1, keepdim=True))
        shift = _zero_where_empty(peak)
        weights, decay = scores.sub_(shift).exp_(), (self.peak - shift).exp_()
        self.total.mul_(decay).add_(weights.sum(-1, keepdim=True))
        self.weighted.mul_(decay).add_(weights @ values)
        self.peak = peak

    def result(self, sinks: Tensor | None, flash_mla: bool) -> tuple[Tensor, Tensor]:
        """(out, lse) under FlashMLA's conventions or FlashAttention's. `sinks` broadcast against (..., rows, 1)."""
        shift, empty = _zero_where_empty(self.peak), self.total == 0
        lse = shift + self.total.log()
        denominator = self.total if sinks is None else self.total + (sinks - shift).exp()
        out = self.weighted / denominator.masked_fill(empty, 1)
        if flash_mla:
            lse.masked_fill_(empty, math.inf)
        elif sinks is not None:
            lse = torch.logaddexp(lse, sinks)
        return out, lse[..., 0].float()


def _zero_where_empty(peak: Tensor) -> Tensor:
    return peak.masked_fill(peak == -math.inf, 0)
