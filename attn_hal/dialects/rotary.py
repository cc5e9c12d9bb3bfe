"""`flash_attn.layers.rotary` in plain torch, which also gives the gradients."""

from typing import Any

import torch
from torch import Tensor

from attn_hal.dialects.arguments import split_heads, unpacked


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns the first R columns of (..., S, H, D) by tables of (..., S, R / 2), which have a row for each token."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1] or sin.shape != cos.shape:
        shapes = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"cos and sin have shapes {shapes}, expected one shape of at most {x.shape[-1] // 2} columns")
    cos, sin = (torch.stack([each, each], -1 if interleaved else -2).flatten(-2)[..., None, :] for each in (cos, sin))
    turning = x[..., :width]
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, x[..., width:]], -1)


def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None, interleaved: bool = False, inplace: bool = False, conjugate: bool = False,
) -> Tensor:  # fmt: skip
    """Turns (B, S, H, D), or (T, H, D) with `cu_seqlens`, by tables of (positions, R / 2), in float32."""
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {tuple(x.shape)}, expected (B, S, H, D), or (T, H, D) with cu_seqlens")
    positions, inside = torch.arange(x.shape[-3], device=x.device), None
    if cu_seqlens is not None:
        sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), positions, right=True)
        inside = (positions >= cu_seqlens[0]) & (positions < cu_seqlens[-1])
        offsets = seqlen_offsets[sequences] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        positions = (positions - cu_seqlens[sequences] + offsets) * inside
    elif isinstance(seqlen_offsets, Tensor):
        positions = positions + seqlen_offsets[:, None]
    elif 0 <= seqlen_offsets <= len(cos) - len(positions):
        positions = positions + seqlen_offsets
    else:
        raise ValueError(f"cos has {len(cos)} positions, expected {len(positions)} from {seqlen_offsets} on")
    cos, sin = cos.detach()[positions].float(), sin.detach()[positions].float()
    turned = apply_rotary_emb_torch(x, cos, -sin if conjugate else sin, interleaved).to(x.dtype)
    if inside is not None:
        turned = torch.where(inside[:, None, None], turned, x)
    if not inplace:
        return turned
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x.copy_(turned)
    # Autograd forbids changing a leaf or one of `unbind`'s views, and the package's own kernel goes behind its back.
    x.data.copy_(turned.detach())
    return turned


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    """`apply_rotary`, in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor, cos: Tensor, sin: Tensor, cos_k: Tensor | None = None, sin_k: Tensor | None = None,
    interleaved: bool = False, seqlen_offsets: int | Tensor = 0, num_heads_q: int | None = None,
) -> Tensor:  # fmt: skip
    """Turns q and k in place, in (B, S, 3, H, D) or in (B, S, H + 2 * Hk, D) with `num_heads_q`."""
    q, k, v = split_heads(qkv, num_heads_q)
    q = apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    k_tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _joined(qkv, q, apply_rotary_emb(k, *k_tables, interleaved, True, seqlen_offsets), v)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place, in (B, S, 2, Hk, D)."""
    k, v = unpacked("kv", kv, 2, 5)
    return _joined(kv, apply_rotary_emb(k, cos, sin, interleaved, True, seqlen_offsets), v)


def _joined(packed: Tensor, *parts: Tensor) -> Tensor:
    """`packed` holds the values already, but only its parts know their history."""
    return torch.cat(parts, 2).view(packed.shape) if packed.requires_grad and torch.is_grad_enabled() else packed


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `apply_rotary_emb`. With `scale_base` it is XPos.

    Models subclass the package's, so the private names are its own too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        cos = self._cos_cached
        fits = cos is not None and seqlen <= self._seq_len_cached and (cos.device, cos.dtype) == (device, dtype)
        if fits and not (self.training and cos.is_inference()):
            return
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        # A model that was cast to 16 bits has rounded its buffers.
        angles = positions * (self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device))
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._seq_len_cached, (self._cos_cached, self._sin_cached) = seqlen, tables.to(dtype)

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0, max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:  # fmt: skip
        """Turns `qkv` in place. With `kv`, the first is q alone, and the result is the pair."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        if self._cos_cached is None:
            raise ValueError("max_seqlen is None, expected an int when seqlen_offset is a tensor")
        tables = self._cos_cached, self._sin_cached
        k_tables = tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, *k_tables, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *k_tables, self.interleaved, seqlen_offset)
