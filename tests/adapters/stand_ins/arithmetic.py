"""Attention as the vendor kernels do it: a key that is loaded and masked still has its value multiplied by 0."""

import math
from itertools import pairwise

import torch


def attend(q, k, v, scale, seen=None, softcap=0.0, qv=None, score_mod=None):
    """(Lq, H, Dv) and an (H, Lq) LSE, which is -inf for an empty row. `seen` is (Lq, Lk)."""
    assert scale > 0, "the maximum is taken before the scale"
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k)
    if qv is not None:
        scores += torch.einsum("qhd,khd->hqk", qv.double(), v)
    scores = softcap * (scores * scale / softcap).tanh() if softcap > 0 else scores * scale
    scores = scores if score_mod is None else score_mod(scores)
    scores = scores if seen is None else scores.masked_fill(~seen, -math.inf)
    lse = scores.logsumexp(-1)
    weights = (scores - lse.nan_to_num(math.nan, 0, 0)[..., None]).exp()
    return torch.einsum("hqk,khd->qhd", weights, v), lse.float()


def paged(cache, row, positions):
    pages = row[positions // cache.shape[1]].long()
    assert ((pages >= 0) & (pages < len(cache))).all(), "illegal memory access"
    return cache.float()[pages, positions % cache.shape[1]]


def require_tensor_map(*tensors):
    for tensor in tensors:
        if tensor is not None:
            steps = [tensor.data_ptr(), *(stride * tensor.element_size() for stride in tensor.stride()[:-1])]
            assert tensor.stride(-1) == 1 and not any(step % 16 for step in steps), "bad tensor map"


def flash(
    q, k, v, *, scale, causal, window=(-1, -1), softcap=0.0, cu_q=None, max_q=None, cu_k=None, lengths=None, table=None,
    batch_idx=None, leftpad=None, qv=None, descales=(None,) * 3, score_mod=None,
    tile=1, exact_window=False, empty_lse=-math.inf, sinks=None,
):  # fmt: skip
    """Any generation of FlashAttention. It loads whole tiles of `tile` keys, and from key 0 unless `exact_window`."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fn)
    assert q.numel() and k.numel() and q.dim() == 4 - (cu_q is not None)
    assert cu_k is None or table is None, "no page table with cu_seqlens_k"
    require_tensor_map(q, k, v, qv)
    for index in (cu_q, cu_k, lengths, table, batch_idx, leftpad):
        assert index is None or (index.dtype == torch.int32 and index.stride(-1) == 1)
    offsets = range(0, q.shape[0] * q.shape[1] + 1, q.shape[1]) if cu_q is None else cu_q.tolist()
    tokens, batch, kv_heads = q.flatten(0, -3).float(), len(offsets) - 1, k.shape[-2]
    out = torch.full((*tokens.shape[:2], v.shape[-1]), math.nan)
    lse = torch.full((tokens.shape[1], len(tokens)), math.nan)
    if q.element_size() > 1:
        descales = (None,) * 3
    assert all(each is None or each.shape == (batch, kv_heads) for each in descales)
    dq, dk, dv = (torch.ones(batch, kv_heads, 1) if each is None else each[..., None] for each in descales)
    left, right = window[0], 0 if causal else window[1]
    for b, (start, end) in enumerate(pairwise(offsets)):
        assert cu_q is None or end - start <= max_q, "max_seqlen_q is too small"
        row, pad = b if batch_idx is None else int(batch_idx[b]), 0 if leftpad is None else int(leftpad[b])
        room = int(cu_k[b + 1] - cu_k[b]) if cu_k is not None else k.shape[1] * (1 if table is None else table.shape[1])
        count = (room if lengths is None else int(lengths[b])) - pad
        if start == end:
            continue
        places = torch.arange(end - start)[:, None] + count - (end - start)
        first = max(int(places[0]) - left, 0) if exact_window and left >= 0 else 0
        at = torch.arange(first, max(first, -(-count // tile) * tile))
        if table is not None:
            keys, values = (paged(cache, table[row], at + pad) for cache in (k, v))
        else:
            whole = [cache[row] if cu_k is None else cache[int(cu_k[b]) :] for cache in (k, v)]
            at = at[at + pad < len(whole[0])]
            keys, values = (each.float()[at + pad] for each in whole)
        seen = (at < count) & ((at >= places - left) | (left < 0)) & ((at <= places + right) | (right < 0))
        queries = tokens[start:end] * dq[b].repeat_interleave(tokens.shape[1] // kv_heads, 0)
        extra = None if qv is None else qv.flatten(0, -3)[start:end]
        out[start:end], lse[:, start:end] = attend(
            queries, keys * dk[b], values * dv[b], scale, seen, softcap, extra, score_mod
        )
    if sinks is not None:
        out *= (lse - sinks[:, None]).sigmoid().nan_to_num(0).T[..., None]
    out, lse = out.to(q.dtype if q.element_size() > 1 else torch.bfloat16), lse.masked_fill(lse == -math.inf, empty_lse)
    if cu_q is None:
        return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return out, lse


def engine_kernel(q, k, v, cu_q, lengths, table, max_q, scale, left, descales=(None,) * 3, even_up_to=1, **options):
    """A causal kernel that loads whole pages from the first, leaves NaN in an empty row, and has scalar descales."""
    assert q.is_contiguous() and table.is_contiguous() and k.stride() == v.stride()
    assert max_q > even_up_to or (cu_q.diff() == max_q).all(), "it takes every sequence to have max_q queries"
    require_tensor_map(q, k)
    dq, dk, dv = (1.0 if each is None else float(each) for each in descales)
    dtype = q.dtype if q.element_size() == 2 else torch.bfloat16
    out, lse = flash(
        q.to(dtype), k.to(dtype), v.to(dtype), scale=scale * dq * dk, causal=True, window=(left, 0), cu_q=cu_q,
        max_q=max_q, lengths=lengths, table=table, tile=k.shape[1], **options,
    )  # fmt: skip
    return (out * dv).masked_fill((lse == -math.inf).T[..., None], math.nan), lse


def fa3_tile(q, k, v, max_q, qv, table, key_by_key):
    """FA3's limits, and how many keys it loads at a time."""
    dim, dim_v = q.shape[-1], v.shape[-1]
    assert dim <= 256 and dim % (16 // q.element_size()) == 0
    assert dim == dim_v or (dim, dim_v) == (192, 128) or (dim <= 64 and dim_v >= 256)
    assert qv is None or (dim <= 64 and dim_v >= 256 and q.element_size() == 2)
    tile = 64 if dim_v == 512 else 80 if dim == 256 else 96 if dim > 128 else 128
    rows = (q.shape[1] if q.dim() == 4 else max_q) * q.shape[-2] // k.shape[-2]
    return tile if table is None or (k.shape[1] % tile == 0 and rows > 64 and not key_by_key) else 1
