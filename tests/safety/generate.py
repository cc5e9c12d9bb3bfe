"""Draws whole calls: any function, shapes, strides, dtypes and mix of features.

What makes a kernel compile afresh comes from one random source and the rest from another, so that a GPU run can keep
to a bounded set of kernels.
"""

import math
from dataclasses import replace

import torch

from attn_hal.conformance import Attention, Merge, Sparse
from attn_hal.conformance.attention import KVCACHE, MLA, MLA_FP8, MLA_QUANTIZATION, VARLEN
from attn_hal.hal.tensors import FLOAT_DTYPES, FP8_DTYPES
from tests.conftest import OWN_PROVIDERS

# Each is what models use, then the rest.
LAYOUTS = ("contiguous", "contiguous", "fused"), ("head_major", "unaligned")
HEAD_SIZES = (64, 128, 128, 192, 256), (32, 16, 8, 2, 5, 24, 40, 72, 80, 96, 112, 160)
LATENT_SIZES = ((576, 512),), ((96, 64), (40, 32), (64, 64), (320, 256), (21, 7))
PAGE_SIZES = (1, 16, 64, 64, 256), (3, 5, 48, 128)
FP8_TYPES = (torch.float8_e4m3fn,), FP8_DTYPES[1:]
TILE_EDGES = (0, 1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257)


class _Kind:
    """Some kinds of call keep to what models use, since those shapes have kernels of their own."""

    def __init__(self, random):
        self.choice, self.randint, self.usual = random.choice, random.randint, _chance(random, 3)

    def among(self, usual, others):
        return self.choice(usual if self.usual else usual + others)


def draw(kind, size, provider="torch", longest=300, widest=5):
    """A spec of up to `widest` sequences of `longest` keys. `kind` and `size` are random.Random, perhaps the same."""
    kind = _Kind(kind)
    floats = FLOAT_DTYPES if provider in ("torch", "native") else (torch.bfloat16, torch.float16)
    family = kind.choice((KVCACHE,) * 5 + (VARLEN,) * 3 + (MLA, MLA, "sparse", "merge"))
    common = {"dtype": kind.choice(floats), "layout": kind.among(*LAYOUTS), "seed": size.randint(0, 2**31)}
    if family == "merge":
        return _merge(kind, size, common)
    if _chance(kind, 4):
        common["cache_dtype"] = kind.among(*FP8_TYPES)
        if _chance(kind, 3):
            common["dtype"] = kind.among((common["cache_dtype"],) * 2, FP8_DTYPES)
    common["out"] = _chance(size, 6)
    if family == "sparse":
        return _sparse(kind, size, common, widest)
    spec = Attention(family, causal=not _chance(kind, 3), scale=size.choice((None, None, 0.05, 0.2)), **common)
    spec = _mla(kind, spec) if family == MLA else _flash_attn(kind, size, spec)
    if provider not in OWN_PROVIDERS:
        # Vendor kernels leave rows outside every sequence unwritten, and trust a hint that is possible.
        spec = replace(spec, stray_queries=0, max_seqlen="none" if spec.max_seqlen == "none" else "exact")
    return _share_pages(size, _lengths(size, spec, longest, widest))


def draw_mixed(kind, size, values=60_000_000):
    """A serving step on a usual layer: decodes, verifies, extends and prefills, in any order.

    Its tensors hold at most about `values` numbers, and so do the oracle's scores for any one sequence.
    """
    spec, mla = Attention(seed=size.randint(0, 2**31), page_size=kind.choice((1, 16, 16, 64, 256))), _chance(kind, 4)
    if mla:
        spec = replace(spec, heads=kind.choice((16, 16, 64, 128)), kv_heads=1, dim_v=512, qv=True, layout="fused")
    else:
        kv_heads, window = kind.choice((1, 2, 4, 8)), _sometimes(kind, 5, (127, 1000, 4095), -1)
        spec = replace(
            spec,
            heads=kv_heads * kind.choice((1, 2, 4, 4, 5, 7, 8, 16)),
            kv_heads=kv_heads,
            dim=kind.choice((64, 128, 128, 128, 256)),
            window=(window, 0) if window > 0 else (-1, -1),
            softcap=_sometimes(kind, 8, (30.0,), 0.0),
            sinks=_sometimes(kind, 6, (torch.bfloat16,), None),
            freed_pages=_chance(size, 2),
        )
    if _chance(kind, 4):
        fp8 = torch.float8_e4m3fn
        spec = replace(spec, cache_dtype=fp8, descales="kv", dtype=kind.choice((fp8, torch.bfloat16)))
    elif _chance(kind, 6):
        spec = replace(spec, dtype=torch.float16)
    q_lens, k_lens = zip(*_serving_step(size, spec, values), strict=True)
    hints = {"max_seqlen": size.choice(("exact", "exact", "none")), "stray_queries": _sometimes(size, 6, (1, 70), 0)}
    return _share_pages(size, replace(spec, q_lens=q_lens, k_lens=k_lens, lse=not _chance(kind, 4), **hints))


def _share_pages(size, spec):
    """Half of the paged calls have up to three prompts. A sequence keeps to its prompt to the end, or leaves it."""
    if not spec.page_size or not spec.k_lens or _chance(size, 2):
        return spec
    prompts = [size.choice(spec.k_lens) for _ in range(size.randint(1, 3))]

    def prefix(keys):
        prompt = size.randint(0, len(prompts) - 1)
        return prompt, size.choice((prompts[prompt],) * 3 + (keys, keys + spec.page_size, size.randint(0, keys)))

    return replace(spec, prefixes=tuple(map(prefix, spec.k_lens)))


def _serving_step(size, spec, values):
    """(queries, keys) of each sequence. The four kinds share the budget unevenly, and so do the sequences of a kind."""
    width = spec.dim + (spec.dim_v or spec.dim)

    def between(least, most):
        return round(math.exp(size.uniform(math.log(least), math.log(max(least, most)))))

    sequences, shares = [], [size.random() ** 2 for _ in range(4)]
    kinds = ((1, 1, 200, True), (2, 16, 30, True), (17, 1500, 4, True), (2, 2000, 6, False))
    for (fewest, most, count, cached), share in zip(kinds, shares, strict=True):
        left = values * share / sum(shares)
        for waiting in range(between(1, count), 0, -1):
            room = min(left, 3 * left / waiting) / width
            queries = between(fewest, min(most, room / (spec.heads + spec.kv_heads), (values / spec.heads) ** 0.5))
            reach = min(80_000, (room - queries * spec.heads) / spec.kv_heads, values / (queries * spec.heads))
            keys = max(queries, between(max(1, reach / 30), reach) * cached)
            sequences.append((queries, keys))
            left -= (queries * spec.heads + keys * spec.kv_heads) * width
    sequences += [(size.randint(0, 1), 0)] * _sometimes(size, 3, (1, 9), 0)  # An engine pads its batch for a graph.
    if _chance(size, 2):
        size.shuffle(sequences)
    return sequences


def _chance(random, one_in):
    return random.randint(1, one_in) == one_in


def _sometimes(random, one_in, choices, otherwise):
    return random.choice(choices) if _chance(random, one_in) else otherwise


def _merge(kind, size, common):
    return Merge(
        base2=_chance(kind, 2),
        tokens=size.randint(0, 70),
        heads=kind.choice((1, 3, 8)),
        dim=512 if _chance(kind, 8) else kind.among(*HEAD_SIZES),
        outputs=kind.choice(("new", "given", "in_place")),
        # Past this, float32 LSEs keep too few bits for a float32 tolerance.
        lse_offset=size.choice((0.0, 0.0, 300.0, -1e4)) * (common["dtype"] != torch.float32),
        **common,
    )


def _sparse(kind, size, common, widest):
    prefill, (dim, dim_v) = _chance(kind, 2), kind.among(*LATENT_SIZES)
    if not prefill and _chance(kind, 2):
        dim, dim_v, common["cache_dtype"] = 576, 512, torch.uint8
    return Sparse(
        prefill=prefill,
        batch=size.randint(0, widest - 1),
        queries=size.randint(1, 3),
        heads=kind.among((16, 64, 128), (1, 5, 70)),
        topk=size.choice((1, 7, 64, 130, 600)),
        pages=size.randint(2, 4),
        page_size=kind.among((64, 64), (1, 5)),
        dim=dim,
        dim_v=dim_v,
        scale=size.choice((0.03, 0.05) + (None,) * (not prefill)),
        sinks=_chance(kind, 2),
        topk_length=_chance(kind, 2),
        log2=prefill and _chance(kind, 3),
        **common,
    )


def _mla(kind, spec):
    function = kind.choice((MLA, MLA_FP8, MLA_QUANTIZATION)) if spec.cache_dtype else MLA
    (dim, dim_v), kv_heads = kind.among(*LATENT_SIZES), kind.among((1, 1, 1), (2,))
    return replace(
        spec,
        function=function,
        heads=kv_heads * kind.among((16, 16, 128), (1, 5, 40)),
        kv_heads=kv_heads,
        dim=dim,
        dim_v=dim_v,
        page_size=kind.among(*PAGE_SIZES),
        packed_q=False,
        descales=kind.choice(("", "k") if function == MLA_QUANTIZATION else ("", "", "k", "q", "qk")),
        sinks=_sometimes(kind, 3, (torch.float32,), None) if function == MLA else None,
        out=spec.out and function == MLA,
    )


def _flash_attn(kind, size, spec):
    varlen, kv_heads, dim = spec.function == VARLEN, kind.choice((1, 2, 3)), kind.among(*HEAD_SIZES)
    qv, reaches = _chance(kind, 6), (0, 1, 5, 31, 64, 100)
    dim_v = 128 if dim == 192 else kind.among(*HEAD_SIZES) if _chance(kind, 5) else None
    spec = replace(
        spec,
        heads=kv_heads * kind.among((1, 2, 4, 7, 8), (1, 3, 5, 17)),
        kv_heads=kv_heads,
        dim=min(dim, 64) if qv else dim,
        dim_v=kind.among((512,), (256, 64, 40)) if qv else dim_v,
        qv=qv,
        only_qv=qv and _chance(kind, 4),
        page_size=None if _chance(kind, 2 if varlen else 3) else kind.among(*PAGE_SIZES),
        packed_q=not _chance(kind, 3),
        packed_k=not _chance(kind, 4),
        lengths=kind.choice(("implied", "tensor") if varlen else ("tensor",) * 4 + ("int", "implied")),
        seqused_q=varlen and _chance(kind, 4),
        batch_idx=not varlen and _chance(kind, 5),
        leftpad=() if not varlen and _chance(kind, 5) else None,
        window=tuple(size.choice(reaches) if _chance(kind, one_in) else -1 for one_in in (3, 6)),
        chunk=size.choice((1, 7, 32, 100)) if _chance(kind, 6) else 0,
        softcap=size.choice((1.5, 30.0)) if _chance(kind, 5) else 0.0,
        sinks=_sometimes(kind, 4, FLOAT_DTYPES, None),
        descales=_sometimes(kind, 1 if spec.cache_dtype else 8, ("qkv", "kv", "kv", "k", "v", ""), ""),
        descale_form=kind.choice(("per_head", "per_head", "broadcast", "single")),
        num_splits=size.choice((0, 0, 1, 3, 64)),
        max_seqlen=size.choice(("exact", "exact", "none", "wrong")),
        lse=not _chance(kind, 4),
        stray_queries=_sometimes(size, 6, (1, 5, 70), 0),
        freed_pages=_chance(size, 3),
    )
    if varlen or spec.lengths == "implied" or not _chance(kind, 3):
        return spec
    return replace(
        spec,
        new_lens=(),
        new_dtype=spec.cache_dtype and kind.choice((spec.cache_dtype, *FLOAT_DTYPES)),
        packed_new=_chance(kind, 2),
        rotary_dim=0 if spec.only_qv else 2 * kind.choice((0, 0, spec.dim // 2, spec.dim // 4, 1)),
        interleaved=_chance(kind, 2),
        rotary_seqlens=_chance(kind, 3),
    )


def _lengths(size, spec, longest, widest):
    """Fills in the lengths. An empty `leftpad` or `new_lens` asks for some."""
    batch = size.randint(spec.new_lens is not None or spec.lengths == "int", widest)

    def each(alike, one):
        return (one(),) * batch if alike else tuple(one() for _ in range(batch))

    def length(limit):
        return min(size.choice(TILE_EDGES), limit) if _chance(size, 2) else size.randint(0, limit)

    # Wide heads and many queries together would spend the time in the oracle.
    most = size.choice((1, 1, 4, max(min(longest // 2, 60_000 // (spec.heads * (spec.dim_v or spec.dim))), 2)))
    q_lens = each(not (spec.packed_q or spec.seqused_q), lambda: size.randint(not _chance(size, 8), most))
    by_shape = spec.lengths == "implied" and not (spec.function == VARLEN and spec.packed_k)
    step = (spec.page_size or 1) if by_shape else 1
    totals = each(by_shape or spec.lengths == "int", lambda: -(-length(longest) // step) * step)
    pads = None if spec.leftpad is None else tuple(length(total) for total in totals)
    new_lens = None
    if spec.new_lens is not None:
        as_queries = _chance(size, 2) and (spec.packed_new or len(set(q_lens)) == 1)
        new_lens = q_lens if as_queries else each(not spec.packed_new, lambda: length(20))
    k_lens = tuple(total - pad for total, pad in zip(totals, pads or (0,) * batch, strict=True))
    return replace(spec, q_lens=q_lens, k_lens=k_lens, leftpad=pads, new_lens=new_lens)
