"""Attention over a KV cache that is split across ranks."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from attn_hal.dialects.arguments import require_tensor
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.tensors import FLOAT_DTYPES


def merge_across_ranks(out: Tensor, lse: Tensor, group: "dist.ProcessGroup | None" = None) -> tuple[Tensor, Tensor]:
    """Combine each rank's (T, H, D) output and base-e (H, T) LSE, over its own keys, into those over all keys.

    Every rank of `group` calls it for the same queries and gets the same result. An infinite LSE marks a row for
    which a rank has no keys. Only one rank passes `sinks` to its attention call.
    """
    _check(out, lse)
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("merge_across_ranks needs a process group: call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group does not include this process, which is rank {dist.get_rank()}")
    scores = lse.T.float().unsqueeze(-1)
    empty = scores.isinf()
    scores = scores.masked_fill(empty, -math.inf)

    peak = scores.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    peak.masked_fill_(peak.isinf(), 0)

    # The weights ride along as a last column, so one sum gives numerator and denominator.
    weight = (scores - peak).exp()
    sums = torch.cat([(out * weight).masked_fill_(empty, 0), weight], dim=-1).contiguous()
    dist.all_reduce(sums, dist.ReduceOp.SUM, group)

    weighted, total = sums.split([out.shape[-1], 1], dim=-1)
    merged = weighted / total.masked_fill(total == 0, 1)
    return merged.to(out.dtype).contiguous(), (peak + total.log()).squeeze(-1).T.contiguous()


def _check(out: Tensor, lse: Tensor) -> None:
    for name, value in (("out", out), ("lse", lse)):
        require_tensor(name, value, FLOAT_DTYPES)
        if value.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(f"{name} requires grad, but merge_across_ranks has no backward pass")
    if out.dim() != 3:
        raise ValueError(f"out has shape {tuple(out.shape)}, expected (tokens, heads, dim)")
    expected = out.shape[1], out.shape[0]
    if lse.shape != expected:
        raise ValueError(f"lse has shape {tuple(lse.shape)}, expected {expected}, which is (heads, tokens) of out")
    if lse.device != out.device:
        raise ValueError(f"lse is on {lse.device}, expected {out.device} like out")
