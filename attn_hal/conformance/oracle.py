"""What each public function must return, from its keyword arguments, with whole score matrices in float64.

It shares no code with any provider, and puts plainness before speed.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from attn_hal.conformance import tokens as packed

Arguments = Mapping[str, Any]
Place = tuple[Any, ...]


def evaluate(function: str, arguments: Arguments, dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    """Every result of a call, the LSE included. The caches must already hold what it appends: see `append`.

    A narrower `dtype` gives the baseline against which errors are judged.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    if function.startswith("merge_state"):
        return _merge(given, 2.0 if function == "merge_state" else math.e, dtype)
    if function.startswith("flash_attn"):
        return _flash_attn(given, function == "flash_attn_varlen_func", dtype)
    if "indices" in given:
        return _sparse(given, function == "flash_mla_sparse_fwd", dtype)
    return _mla(given, dtype)


def append(arguments: Arguments) -> None:
    """Write the `k` and `v` of a `flash_attn_with_kvcache` call into its caches."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if "v" not in given:
        return
    for b, new in enumerate(_places(given["v"], given.get("cu_seqlens_k_new"))):
        length = _item(given["cache_seqlens"], b)
        for name in "v" if given.get("only_qv") else "kv":
            cache, tokens = given[f"{name}_cache"], given[name][new].double()
            steps = torch.arange(len(tokens), device=tokens.device)
            if name == "k" and "rotary_cos" in given:
                tokens = _rotary(given, tokens, _item(given.get("rotary_seqlens", length), b) + steps)
            if cache.element_size() == 1:
                if given[name].dtype != cache.dtype:
                    tokens = tokens / _descale(given.get(f"{name}_descale"), b)
                tokens = tokens.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
            as_bits(cache)[_slots(given, cache, b, length + steps)] = as_bits(tokens.to(cache.dtype))


def largest_value(function: str, arguments: Arguments) -> float:
    """max |V| after descaling, which scales the tolerance. NaN marks unused slots."""
    if function.startswith("merge_state"):
        values, descale = torch.cat([arguments["v_a"], arguments["v_b"]]), None
    elif function.startswith("flash_attn"):
        values, descale = arguments.get("v_cache", arguments.get("v")), arguments.get("v_descale")
    else:
        values = _latent(arguments.get("k_cache", arguments.get("kv")), arguments)
        if arguments.get("extra_k_cache") is not None:
            values = torch.cat(
                [values.flatten().float(), _latent(arguments["extra_k_cache"], arguments).flatten().float()]
            )
        descale = arguments.get("descale_k", arguments.get("k_scale"))
    if values.numel() == 0 or (descale is not None and descale.numel() == 0):
        return 0.0
    return float(values.float().nan_to_num(0.0).abs().max()) * (1.0 if descale is None else float(descale.abs().max()))


def as_bits(tensor: Tensor) -> Tensor:
    """An integer view: it can be indexed whatever the type, and NaN equals itself in it."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _take(tensor: Tensor, place: Place) -> Tensor:
    return as_bits(tensor)[place].view(tensor.dtype)


def _item(value: Any, b: int) -> int:
    return int(value[b] if isinstance(value, Tensor) else value)


def _descale(descale: Tensor | None, b: int) -> Tensor | float:
    """A factor for (tokens, kv heads, dim)."""
    if descale is None:
        return 1.0
    return float(descale) if descale.numel() == 1 else descale[b, :, None].double()


def _places(tensor: Tensor, offsets: Tensor | None) -> Iterator[Place]:
    """The index of each sequence's tokens in a packed or batched tensor."""
    if offsets is None:
        return ((b, slice(0, tensor.shape[1])) for b in range(len(tensor)))
    bounds = offsets.tolist()
    return ((slice(bounds[b], bounds[b + 1]),) for b in range(len(bounds) - 1))


def _slots(given: Arguments, cache: Tensor, b: int, positions: Tensor) -> Place:
    """The index in the cache of these positions of sequence b."""
    row = _item(given.get("cache_batch_idx", b), b)
    if "page_table" in given:
        return given["page_table"][row, positions // cache.shape[1]].long(), positions % cache.shape[1]
    if "cu_seqlens_k" in given:
        return (positions + int(given["cu_seqlens_k"][b]),)
    return row, positions


def _length(given: Arguments, cache: Tensor, b: int) -> int:
    """With left padding, before appending."""
    for name in ("cache_seqlens", "seqused_k"):
        if name in given:
            return _item(given[name], b)
    if "cu_seqlens_k" in given:
        return int(given["cu_seqlens_k"][b + 1] - given["cu_seqlens_k"][b])
    return int(cache.shape[1] * (given["page_table"].shape[1] if "page_table" in given else 1))


def _rotary(given: Arguments, tokens: Tensor, positions: Tensor) -> Tensor:
    turns = torch.complex(given["rotary_cos"][positions].double(), given["rotary_sin"][positions].double())[:, None]
    pairs = torch.arange(turns.shape[-1], device=tokens.device)
    real, imag = (2 * pairs, 2 * pairs + 1) if given.get("rotary_interleaved", True) else (pairs, pairs + len(pairs))
    turned, result = torch.complex(tokens[..., real], tokens[..., imag]) * turns, tokens.clone()
    result[..., real], result[..., imag] = turned.real, turned.imag
    return result


def _mask(given: Arguments, b: int, queries: int, keys: int, device: torch.device) -> Tensor:
    p = torch.arange(queries, device=device)[:, None] + keys - queries
    j = torch.arange(keys, device=device)
    left, right = given.get("window_size", (-1, -1))
    sees = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if left >= 0:
        sees &= j >= p - left
    if given.get("causal") or right >= 0:
        sees &= j <= p + (0 if given.get("causal") else right)
    if chunk := given.get("attention_chunk"):
        sees &= j // chunk == p // chunk
    for first, last in given["mm_prefix_range"][b].tolist() if "mm_prefix_range" in given else ():
        together = (first < last) & (max(first, 0) <= p) & (p <= last) & (first <= j) & (j <= last)
        sees |= together & (j >= p - left) if given.get("mm_prefix_clamp_sliding_window") and left >= 0 else together
    return sees


def _alibi(given: Arguments, b: int, queries: int, seen: Tensor) -> Tensor | None:
    """(queries, heads, the keys that are seen)."""
    if (slopes := given.get("alibi_slopes")) is None:
        return None
    p = torch.arange(queries, device=seen.device)[:, None, None] + len(seen) - queries
    return -(slopes[b] if slopes.dim() == 2 else slopes).double()[:, None] * (p - seen.nonzero()[:, 0]).abs()


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sees: Tensor,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One sequence: out (queries, heads, dim_v), then the sinkless LSE and the top score, each (queries, heads)."""
    (queries, heads, _), (keys, kv_heads, dim_v) = q.shape, v.shape
    scores = torch.einsum("ighd,jgd->ighj", q.unflatten(1, (kv_heads, -1)), k).flatten(1, 2) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    scores = scores.masked_fill(~sees[:, None], -math.inf)
    # One more key, whose value is 0, stands for the sink.
    nothing = scores.new_full((queries, heads, 1), -math.inf)
    sink = nothing if sinks is None else sinks.to(q.dtype)[:, None].expand_as(nothing)
    weights = torch.cat([scores, sink], dim=-1).softmax(-1)[..., :keys]
    weights = weights.masked_fill(~sees[:, None] | (sink == math.inf), 0)
    out = torch.einsum("ighj,jgd->ighd", weights.unflatten(1, (kv_heads, heads // kv_heads)), v)
    scores = torch.cat([scores, nothing], dim=-1)
    return out.reshape(queries, heads, dim_v), scores.logsumexp(-1), scores.amax(-1)


def _flash_attn(given: Arguments, varlen: bool, dtype: torch.dtype, sinks_in_lse: bool = True) -> tuple[Tensor, Tensor]:
    only_qv = given.get("only_qv", False)
    query, v_cache = given["qv" if only_qv else "q"], given["v" if varlen else "v_cache"]
    device, group = query.device, query.shape[-2] // v_cache.shape[-2]
    out = torch.zeros((*query.shape[:-1], v_cache.shape[-1]), dtype=dtype, device=device)
    lse = torch.full(query.shape[:-1], -math.inf, dtype=dtype, device=device)
    appended = [] if varlen or "v" not in given else list(_places(given["v"], given.get("cu_seqlens_k_new")))
    for b, place in enumerate(_places(query, given.get("cu_seqlens_q"))):
        if "seqused_q" in given:
            place = (*place[:-1], slice(place[-1].start, place[-1].start + int(given["seqused_q"][b])))
        queries, length = len(query[place]), _length(given, v_cache, b)
        end = length + (len(given["v"][appended[b]]) if appended else 0)
        positions = torch.arange(_item(given.get("cache_leftpad", 0), b), end, device=device)
        sees = _mask(given, b, queries, len(positions), device)
        seen = sees.any(0)
        slots = _slots(given, v_cache, b, positions[seen])
        v = _take(v_cache, slots).double() * _descale(given.get("v_descale"), b)
        q_parts, k_parts = ([given["qv"][place].double()], [v]) if "qv" in given else ([], [])
        if not only_qv:
            q_parts.append(_turned_queries(given, given["q"][place], b, length))
            k = _take(given["k" if varlen else "k_cache"], slots)
            k_parts.append(k.double() * _descale(given.get("k_descale"), b))
        factor = _descale(given.get("q_descale"), b)
        q = torch.cat(q_parts, -1) * (factor.repeat_interleave(group, 0) if isinstance(factor, Tensor) else factor)
        scale, sinks = given.get("softmax_scale", q.shape[-1] ** -0.5), given.get("sinks")
        bias = _alibi(given, b, queries, seen)
        operands = q.to(dtype), torch.cat(k_parts, -1).to(dtype), v.to(dtype)
        out[place], lse[place], _ = _attend(*operands, sees[:, seen], scale, given.get("softcap", 0.0), sinks, bias)
        if sinks is not None and sinks_in_lse:
            lse[place] = torch.logaddexp(lse[place], sinks.to(dtype))
    return out, lse.transpose(-1, -2)


def _turned_queries(given: Arguments, q: Tensor, b: int, length: int) -> Tensor:
    if "rotary_cos" not in given:
        return q.double()
    masked = given.get("causal") or given.get("attention_chunk") or max(given.get("window_size", (-1, -1))) >= 0
    positions = _item(given.get("rotary_seqlens", length), b) + torch.arange(len(q), device=q.device) * bool(masked)
    return _rotary(given, q.double(), positions).to(torch.bfloat16 if q.element_size() == 1 else q.dtype).double()


def _latent(cache: Tensor, arguments: Arguments) -> Tensor:
    """An MLA cache in a float type, whether it holds floats, raw FP8 bytes or packed tokens."""
    if cache.shape[-1] != arguments["q"].shape[-1] and (name := packed.name_of(cache, arguments.get("kv_format"))):
        layout, split = packed.LAYOUTS[name], packed.is_split(name, arguments.get("use_legacy", False))
        return packed.decode(packed.join_pages(cache, layout) if split else cache, layout)
    if cache.dtype == torch.uint8:
        return cache.view(torch.float8_e5m2 if "e5m2" in arguments["kv_cache_dtype"] else torch.float8_e4m3fn)
    return cache


def _mla(given: Arguments, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    cache, descale = _latent(given["k_cache"], given), given.get("descale_k", given.get("k_scale"))
    same = {name: given.get(name) for name in ("q", "cache_seqlens", "softmax_scale", "causal")}
    renamed = {
        "k_cache": cache,
        "v_cache": cache[..., : given["head_dim_v"]],
        "page_table": given["block_table"],
        "q_descale": given.get("descale_q"),
        "k_descale": descale,
        "v_descale": descale,
        "sinks": given.get("attn_sink"),
    }
    spelled = {name: value for name, value in (same | renamed).items() if value is not None}
    out, lse = _flash_attn(spelled, False, dtype, sinks_in_lse=False)
    return out, lse.masked_fill(lse == -math.inf, math.inf)


def _sparse(given: Arguments, prefill: bool, dtype: torch.dtype) -> tuple[Tensor, ...]:
    q = (given["q"][:, None] if prefill else given["q"]).double() * _descale(given.get("descale_q"), 0)
    caches = [("kv" if prefill else "k_cache", "indices", "topk_length")]
    caches += [("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")] * ("extra_k_cache" in given)
    pools = [(_latent(given[cache], given).flatten(0, -3), indices, lengths) for cache, indices, lengths in caches]
    dim_v, scale = given.get("d_v", given.get("head_dim_v", 512)), given.get("sm_scale", given.get("softmax_scale"))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out = torch.zeros((*q.shape[:-1], dim_v), dtype=dtype, device=q.device)
    lse, top = out[..., 0].clone(), out[..., 0].clone()
    for b in range(q.shape[0]):
        for i in range(q.shape[1]):
            named = []
            for pool, indices, lengths in pools:
                chosen = given[indices][b, i].long()
                chosen = chosen[: max(int(given[lengths][b]), 0)] if lengths in given else chosen
                named.append(_take(pool, (chosen[(chosen >= 0) & (chosen < len(pool))],)).double())
            k = (torch.cat(named) * _descale(given.get("descale_k"), 0)).to(dtype)
            sees = torch.ones(1, len(k), dtype=torch.bool, device=q.device)
            results = _attend(q[b, i, None].to(dtype), k, k[..., :dim_v], sees, scale, 0.0, given.get("attn_sink"))
            out[b, i], lse[b, i], top[b, i] = (result[0] for result in results)
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    if not prefill:
        return out, lse.transpose(1, 2)
    unit = math.log(2) if given.get("return_log2_lse") else 1.0
    return out[:, 0], top[:, 0] / unit, lse[:, 0] / unit


def _merge(given: Arguments, base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    s = torch.stack([given["s_a"].double(), given["s_b"].double()]) * math.log(base)
    s = s.masked_fill(s.isinf(), -math.inf)
    shares = s.softmax(0).to(dtype)[..., None] * torch.stack([given["v_a"], given["v_b"]]).to(dtype)
    return shares.masked_fill(s.isinf()[..., None], 0).sum(0), s.logsumexp(0) / math.log(base)
