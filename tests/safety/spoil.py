"""Every way that we know to spoil one argument of a good call."""

import math

import torch

from attn_hal.conformance import Call

# Never read, so nothing in them is a fault.
_IGNORED = {"tile_scheduler_metadata", "num_splits"}
_PER_SEQUENCE = {"cache_seqlens", "cache_batch_idx", "cache_leftpad", "rotary_seqlens", "seqused_q", "seqused_k"}
_FIXED_FIRST_SIZE = _PER_SEQUENCE | {"cu_seqlens_k", "cu_seqlens_k_new", "sinks", "attn_sink", "topk_length", "out"}
_FIXED_FIRST_SIZE |= {"v_cache", "rotary_sin", "indices", "s_a", "v_b", "s_b", "v_merged", "s_merged", "block_table"}
_BAD_OPTIONS = {
    "softmax_scale": ("1", math.nan, math.inf),
    "sm_scale": ("1", math.nan),
    "softcap": (-1.0, math.nan, "1"),
    "window_size": (3, (1, 2, 3), (1.5, 0), ("1", 0)),
    "attention_chunk": (-4, 2.5),
    "causal": ("yes", 2),
    "max_seqlen_q": (-1, 1.5),
    "head_dim_v": (0, 10**6, None),
    "d_v": (0, 10**6),
}


def malformed(call):
    """(name, bad value) for faults that show without reading a tensor."""
    for name, value in call.arguments.items():
        yield from ((name, bad) for bad in _BAD_OPTIONS.get(name, ()))
        if not isinstance(value, torch.Tensor) or name in _IGNORED:
            continue
        yield name, [0]
        yield name, value.double()
        yield name, value.to("meta")
        if value.numel() != 1:
            yield name, value[None, None]
        if name in _FIXED_FIRST_SIZE and not (name == "v_cache" and call.arguments.get("only_qv")):
            yield name, value.new_empty(len(value) + 1, *value.shape[1:])
        if name in ("k_cache", "v_cache", "page_table", "block_table") and value.numel() and value.shape[-1] > 1:
            yield name, value.new_empty(*value.shape, 2)[..., 0]


def out_of_range(call: Call, spec):
    """(name, bad value) for lengths, offsets and page numbers that would reach outside a tensor."""
    arguments = {name: value for name, value in call.arguments.items() if isinstance(value, torch.Tensor)}
    if not getattr(spec, "k_lens", None):
        return

    def changed(name, index, value):
        tensor = arguments[name].clone()
        tensor[index] = value
        return name, tensor

    for name in sorted(_PER_SEQUENCE & arguments.keys()):
        if name != "rotary_seqlens" or spec.q_lens[-1] or spec.new_lens[-1]:
            yield from (changed(name, -1, value) for value in (-1, 10**6, 2**31 - 1))
    for name in sorted({"cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k_new"} & arguments.keys()):
        yield changed(name, 0, -1)
        yield changed(name, -2, int(arguments[name][-1]) + 1)
        if name != "cu_seqlens_k" or not spec.page_size:
            yield changed(name, -1, 10**6)
    new = spec.new_lens[-1] if spec.new_lens else 0
    for name in {"page_table", "block_table"} & arguments.keys():
        if spec.q_lens[-1] and spec.k_lens[-1] + new:
            row = int(arguments["cache_batch_idx"][-1]) if spec.batch_idx else -1
            last = (spec.leftpad[-1] if spec.leftpad else 0) + spec.k_lens[-1] + new - 1
            pool = next(len(arguments[cache]) for cache in ("v_cache", "k_cache", "v") if cache in arguments)
            yield from (changed(name, (row, last // spec.page_size), page) for page in (-1, pool, 2147480000))
