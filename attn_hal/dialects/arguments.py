"""Arguments that the dialects spell and check alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Window = Sequence[int | None] | Tensor | None


def require_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...] = ()) -> None:
    """For an argument that is read before, or without, a request's validation. With no `dtypes`, any will do."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}, expected a tensor")
    if dtypes and tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}")


def window_sides(window_size: Any) -> tuple[Any, Any]:
    """None, for a side or for both, is unbounded."""
    try:
        left, right = (-1, -1) if window_size is None else window_size
    except (TypeError, ValueError):
        raise ValueError(f"window_size is {window_size!r}, expected a pair of ints (left, right)") from None
    return (left, right) if type(left) is int and type(right) is int else (_side(left), _side(right))


def _side(side: Any) -> Any:
    """A tensor on an accelerator is left to be refused, since reading it would wait for the device."""
    if isinstance(side, Tensor) and side.is_cpu and side.dim() == 0 and not torch.compiler.is_compiling():
        return side.item()
    return -1 if side is None else side


def length_hint(length: Any) -> Any:
    """Some callers pass a maximum as a tensor. It is only a hint, so it is not worth a sync."""
    return length if length is None or type(length) is int or not isinstance(length, Tensor) else None


def lengths_or_length(cache_seqlens: Any) -> dict[str, Any]:
    """The request's field for `cache_seqlens`, which is a tensor or one int."""
    return {"seqused_k" if isinstance(cache_seqlens, (Tensor, list, tuple)) else "uniform_seqlen_k": cache_seqlens}


def unpacked(name: str, packed: Any, count: int, dimensions: int) -> tuple[Tensor, ...]:
    """Views of the tensors that are stacked just ahead of the heads."""
    require_tensor(name, packed)
    if packed.dim() != dimensions or packed.shape[-3] != count:
        leading = "batch, tokens" if dimensions == 5 else "tokens"
        raise ValueError(f"{name} has shape {tuple(packed.shape)}, expected ({leading}, {count}, heads, dim)")
    return packed.unbind(-3)


def split_heads(qkv: Any, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """Views of q, k and v in (B, S, 3, H, D), or in (B, S, H + 2 * Hk, D) given H."""
    if not isinstance(qkv, Tensor) or qkv.dim() != 4:
        return unpacked("qkv", qkv, 3, 5)
    heads = qkv.shape[2]
    if not isinstance(num_heads_q, int) or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(f"num_heads_q is {num_heads_q!r}, expected an int that leaves 2 * Hk of qkv's {heads} heads")
    v_start = (heads + num_heads_q) // 2
    return qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:v_start], qkv[:, :, v_start:]
