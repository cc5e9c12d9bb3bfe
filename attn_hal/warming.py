"""Compiles ahead of serving, so that no request waits for a compiler."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from attn_hal import flash_attn, flash_mla, indexer
from attn_hal.fallbacks.triton.parallel import side_by_side
from attn_hal.hal.dispatch import request_of
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.formats import V32, V41, V41_FP4
from attn_hal.hal.policy import current
from attn_hal.hal.provider import Kernel, Planner
from attn_hal.hal.resolver import choose, takers
from attn_hal.hal.tensors import FP8_DTYPES
from attn_hal.merge import merge_state, merge_state_v2

_BATCH, _INDEX_DIM = 2, 128


def warmup(
    *,
    heads: int,
    head_size: int,
    kv_heads: int | None = None,
    head_size_v: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    page_size: int = 1,
    mla: bool = False,
    sparse: bool = False,
    append: bool = False,
    device: torch.device | str | None = None,
    kv_format: str | None = None,
    use_legacy: bool = False,
    index_heads: int | None = None,
    **options: Any,
) -> None:
    """Compile every kernel that one kind of attention layer needs, at any batch size and length.

    With `mla`, `head_size` and `head_size_v` are those of the latent cache, such as 576 and 512. `options` are the
    layer's other FlashAttention arguments: `window_size`, `softcap`, `sinks`, `rotary_cos`, and so on.
    """
    latent, gathered = mla or sparse or kv_format is not None, kv_format not in (None, V32.name)
    if kv_format == V32.name:
        sparse, kv_dtype = True, torch.float8_e4m3fn
    kv_heads = (1 if latent else heads) if kv_heads is None else kv_heads
    head_size_v = (V32.latent if latent else head_size) if head_size_v is None else head_size_v
    sizes = {"heads": heads, "head_size": head_size, "kv_heads": kv_heads, "head_size_v": head_size_v}
    for name, size in (
        sizes | {"page_size": page_size, "index_heads": 1 if index_heads is None else index_heads}
    ).items():
        if not isinstance(size, int) or size < 1:
            raise (ValueError if isinstance(size, int) else TypeError)(f"{name} is {size!r}, expected an int above 0")
    if latent and not gathered and head_size_v >= head_size:
        raise ValueError(f"head_size_v is {head_size_v}, expected less than head_size ({head_size}) with mla")
    where, kv_dtype = _default_device() if device is None else torch.device(device), kv_dtype or dtype

    def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=where)

    calls: list[functools.partial[Any]] = []
    k = empty(_BATCH, page_size, kv_heads, head_size, dtype=kv_dtype)
    # Engines quantize q to match an FP8 cache, or leave it wide.
    for q_dtype in dict.fromkeys([dtype, kv_dtype if kv_dtype in FP8_DTYPES else dtype]):
        q = empty(_BATCH, 1, heads, head_size, dtype=q_dtype)
        if kv_format is not None and gathered:
            calls += _gathered_calls(q, page_size, kv_format, use_legacy, options.get("sinks"))
        elif latent:
            calls += _latent_calls(q, k, head_size_v, sparse)
            absorbed = {"qv": q[..., :head_size_v]} | options
            calls += _cached_calls(q[..., head_size_v:], k[..., head_size_v:], k[..., :head_size_v], append, absorbed)
        else:
            calls += _cached_calls(q, k, empty(*k.shape[:-1], head_size_v, dtype=kv_dtype), append, options)
    if not latent:
        offsets, masks = empty(_BATCH + 1, dtype=torch.int32), _without_rotary(options)
        q, k = empty(_BATCH, heads, head_size), empty(_BATCH, kv_heads, head_size)
        v = empty(_BATCH, kv_heads, head_size_v)
        calls.append(functools.partial(flash_attn.flash_attn_varlen_func, q, k, v, offsets, offsets, **masks))
    state = empty(_BATCH, heads, head_size_v), empty(_BATCH, heads, dtype=torch.float32)
    calls += [functools.partial(merge, *state, *state) for merge in (merge_state, merge_state_v2)]
    if index_heads is not None:
        calls += _indexer_calls(empty(_BATCH, index_heads, _INDEX_DIM, dtype=torch.float8_e4m3fn), page_size)
    with torch.no_grad():
        _warm_together([each for call in calls for each in _all_takers(call)])


def warm(calls: Iterable["functools.partial[Any]"]) -> None:
    """Compile, in parallel, all that these calls of the public functions need at any batch size and length.

    Nothing is run. Only the provider that would serve a call is warmed, and a call that none serves is passed over.
    """
    chosen = []
    with torch.no_grad():
        for call in calls:
            with contextlib.suppress(UnsupportedError):
                request, signature = request_of(call)
                chosen.append((choose(signature, current.get())[1], request))
        _warm_together(chosen)


def _warm_together(bound: Iterable[tuple[Kernel | Planner, Any]]) -> None:
    planned = [(planner, request) for planner, request in bound if isinstance(planner, Planner)]
    side_by_side(lambda each: each[0].warm(each[1]), planned)


def _default_device() -> torch.device:
    return torch.device(next((kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()), "cpu"))


def _without_rotary(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not name.startswith("rotary_")}


def _ints(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _cached_calls(
    q: Tensor, k: Tensor, v: Tensor, append: bool, options: dict[str, Any]
) -> Iterator["functools.partial[Any]"]:
    """Batched and varlen queries on a paged cache."""
    cache: dict[str, Any] = {"page_table": _ints(q, _BATCH, 1), "cache_seqlens": _ints(q, _BATCH), "causal": True}
    call = functools.partial(flash_attn.flash_attn_with_kvcache, k_cache=k, v_cache=v, **cache)
    for varlen in (False, True):
        form = {"q": q} | options
        if append:
            form |= {"k": q.new_empty(_BATCH, 1, *k.shape[2:]), "v": q.new_empty(_BATCH, 1, *v.shape[2:])}
        if varlen:
            form |= {name: form[name][:, 0] for name in ("q", "qv", "k", "v") if name in form}
            form |= {"cu_seqlens_q": _ints(q, _BATCH + 1), "cu_seqlens_k_new": _ints(q, _BATCH + 1)}
        yield functools.partial(call, **form)
        if append:
            yield functools.partial(call, **_without_rotary(form) | {"k": None, "v": None})


def _latent_calls(q: Tensor, k: Tensor, head_dim_v: int, sparse: bool) -> Iterator["functools.partial[Any]"]:
    decode = functools.partial(flash_mla.flash_mla_with_kvcache, q)
    yield functools.partial(decode, k, _ints(q, _BATCH, 1), _ints(q, _BATCH), head_dim_v, None)
    if sparse and q.dtype not in FP8_DTYPES:
        if k.dtype in FP8_DTYPES and k.shape[-1] == V32.dim:
            k = k.new_empty((*k.shape[:-1], V32.token_bytes), dtype=torch.uint8)
        indices, kv = _ints(q, _BATCH, 1, 128), q.new_empty(_BATCH, 1, q.shape[-1])
        for length in (None, _ints(q, _BATCH)):
            yield functools.partial(decode, k, None, None, head_dim_v, None, indices=indices, topk_length=length)
            yield functools.partial(flash_mla.flash_mla_sparse_fwd, q[:, 0], kv, indices, 1.0, head_dim_v, None, length)


def _gathered_calls(
    q: Tensor, page_size: int, kv_format: str, use_legacy: bool, sinks: Tensor | None
) -> Iterator["functools.partial[Any]"]:
    """DeepSeek V4's decode, with and without each optional tensor, and its prefill."""
    values, indices, lengths = (
        q.new_zeros(_BATCH, page_size, 1, q.shape[-1], dtype=torch.bfloat16),
        _ints(q, _BATCH, 1, 128),
        [None, _ints(q, _BATCH)],
    )
    caches = [
        flash_mla.pack_fp8_cache(values, name, use_legacy)
        for name in [kv_format] + [V41_FP4.name] * (kv_format == V41.name)
    ]
    common: dict[str, Any] = {"indices": indices, "attn_sink": sinks, "kv_format": kv_format, "use_legacy": use_legacy}
    for length in lengths:
        decode = functools.partial(
            flash_mla.flash_mla_with_kvcache, q, caches[0], None, None, V32.latent, None, **common
        )
        yield functools.partial(decode, topk_length=length)
        for cache, extra_length in itertools.product(caches, lengths):
            extra = {"extra_k_cache": cache, "extra_indices_in_kvcache": indices, "extra_topk_length": extra_length}
            yield functools.partial(decode, topk_length=length, **extra)
        kv = q.new_empty(_BATCH, 1, q.shape[-1])
        yield functools.partial(flash_mla.flash_mla_sparse_fwd, q[:, 0], kv, indices, 1.0, V32.latent, sinks, length)


def _indexer_calls(q: Tensor, page_size: int) -> Iterator["functools.partial[Any]"]:
    weights, rows = q.new_empty(q.shape[:2], dtype=torch.float32), _ints(q, _BATCH)
    keys = q.new_empty(_BATCH, _INDEX_DIM), weights.new_empty(_BATCH)
    for width in (0, _BATCH):
        yield functools.partial(indexer.fp8_mqa_logits, q, keys, weights, rows, rows, False, width)
    cache = q.new_empty((_BATCH, page_size, 1, _INDEX_DIM + 4), dtype=torch.uint8)
    yield functools.partial(indexer.fp8_paged_mqa_logits, q[:, None], cache, weights, rows, rows[:, None], None, 1)
    yield functools.partial(indexer.topk, weights, rows, 1)


def _all_takers(call: "functools.partial[Any]") -> Iterator[tuple[Kernel | Planner, Any]]:
    """Every provider that takes the call: a vendor kernel may pass a large batch on to the next."""
    request, signature = request_of(call)
    policy = current.get()
    choose(signature, policy)
    return ((bound, request) for bound in takers(signature, policy))
