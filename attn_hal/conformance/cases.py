"""The named cases. Most differ from a small bf16 paged decode in one respect, so that a failure names its cause."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from attn_hal.conformance.attention import MLA, MLA_FP8, MLA_QUANTIZATION, VARLEN, Attention
from attn_hal.conformance.indexer import Logits, Topk
from attn_hal.conformance.merge import Merge
from attn_hal.conformance.sparse import Sparse

Spec = Attention | Sparse | Merge | Logits | Topk


@dataclass(frozen=True)
class Case:
    name: str
    feature: str  # the row under which a report groups it
    spec: Spec
    known: tuple[float, ...] | None = None  # each query token's output, worked out by arithmetic
    strict: bool = False  # see `verify`


_BF16, _FP16, _FP32, _E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
_OTHER_FP8 = {"e5m2": torch.float8_e5m2, "e4m3fnuz": torch.float8_e4m3fnuz, "e5m2fnuz": torch.float8_e5m2fnuz}

V4_DECODE = Sparse(dim=512, cache_dtype=torch.uint8, kv_format="V4", heads=8, topk=40, extra_topk=70)
PAGED_LOGITS = Logits(page_size=64)
DECODE = Attention()
EXTEND = Attention(q_lens=(5, 1, 70))
PREFILL = Attention(VARLEN, (70, 1, 9), (70, 1, 9), page_size=None, lengths="implied")
PREFIXED = replace(PREFILL, q_lens=(4, 2, 2), k_lens=(37, 2, 150))
DENSE = Attention(q_lens=(2, 2, 2), packed_q=False, page_size=None)
APPEND = replace(DENSE, new_lens=(2, 2, 2))
LATENT = Attention(MLA, heads=16, kv_heads=1, dim=576, dim_v=512, page_size=64)
ABSORBED = Attention(heads=16, kv_heads=1, dim_v=512, qv=True, page_size=1, layout="fused")
# Two groups take turns, among a sequence that shares nothing, one that leaves its group early, and one that ends in it.
SHARING = Attention(
    q_lens=(1,) * 9,
    k_lens=(550, 300, 70, 513, 290, 600, 320, 280, 400),
    prefixes=((0, 512), (1, 256), (2, 0), (0, 512), (1, 256), (0, 512), (0, 192), (1, 256), (0, 512)),
)
SPARSE_DECODE, SPARSE_PREFILL = Sparse(cache_dtype=torch.uint8), Sparse(prefill=True)


def _case(feature: str, name: str, base: Spec, /, known: Any = None, strict: bool = False, **changes: Any) -> Case:
    return Case(f"{feature}-{name}", feature, replace(base, **changes), known, strict)


def _ramp(feature: str, name: str, queries: int, k_lens: tuple[int, ...], known: Any, **changes: Any) -> Case:
    """With q = 0 and V[j] = j + 1, a row's output is 1 more than the mean of the positions that it sees."""
    return _case(feature, name, DECODE, known, values="ramp", q_lens=(queries,) * len(k_lens), k_lens=k_lens, **changes)


def _layouts() -> Iterator[Case]:
    yield _case("decode", "paged", DECODE)
    yield _case("decode", "fp16", DECODE, dtype=_FP16)
    yield _case("decode", "fp32", DECODE, dtype=_FP32)
    yield _case("decode", "long", DECODE, k_lens=(1500, 3, 700))
    yield _case("decode", "lengths-around-a-tile", DECODE, q_lens=(1,) * 5, k_lens=(1, 15, 17, 31, 33))
    yield _case("decode", "without-lse", DECODE, lse=False)
    yield _case("decode", "more-splits-than-keys", DECODE, k_lens=(3, 0, 5), num_splits=16)
    yield _case("decode", "into-out", DECODE, out=True)
    yield _case("extend", "ragged", EXTEND)
    yield _case("extend", "fp32", EXTEND, dtype=_FP32)
    yield _case("extend", "verify", DECODE, q_lens=(4, 4, 4), k_lens=(37, 4, 150), packed_q=False)
    yield _case("extend", "no-max-seqlen", EXTEND, q_lens=(4, 2, 2), max_seqlen="none")
    yield _case("extend", "not-causal", EXTEND, causal=False, scale=0.3)
    yield _ramp("extend", "bottom-right", 2, (5,), (2.5, 3))
    yield _case("varlen", "prefill", PREFILL)
    yield _case("varlen", "fp16", PREFILL, dtype=_FP16)
    yield _case("varlen", "cached-prefix", PREFIXED)
    yield _case("varlen", "not-causal", PREFIXED, causal=False)
    yield _case("varlen", "batched", PREFILL, q_lens=(9, 9), k_lens=(20, 20), packed_q=False, packed_k=False)
    yield _case("varlen", "paged", PREFIXED, page_size=16)
    yield _case("seqused", "k", PREFIXED, lengths="tensor")
    yield _case("seqused", "q", PREFIXED, seqused_q=True, sinks=_BF16)
    yield _case("seqused", "k-paged", PREFIXED, page_size=16, lengths="tensor", packed_k=False)
    yield _case("dense-cache", "lengths", DENSE)
    yield _case("dense-cache", "one-length", DENSE, k_lens=(37,) * 3, lengths="int")
    yield _case("dense-cache", "whole", DENSE, k_lens=(37,) * 3, lengths="implied")
    yield _case("dense-cache", "batch-idx", DENSE, batch_idx=True)
    yield _case("dense-cache", "leftpad", DENSE, leftpad=(5, 0, 70))
    yield _ramp("empty", "sequences", 1, (0, 5, 0), (0, 3, 0))
    yield _case("empty", "batch", DECODE, q_lens=(), k_lens=())
    yield _case("empty", "no-queries", EXTEND, q_lens=(3, 0, 2))
    yield _case("empty", "more-queries-than-keys", EXTEND, q_lens=(7, 3, 2), k_lens=(3, 0, 37))
    yield _case("strides", "fused", EXTEND, layout="fused")
    yield _case("strides", "fused-varlen", PREFILL, layout="fused")
    yield _case("strides", "head-major", EXTEND, layout="head_major")
    yield _case("strides", "unaligned", EXTEND, layout="unaligned", out=True)


def _sizes() -> Iterator[Case]:
    for dim in (40, 72, 80, 96, 112, 128, 160, 256):
        yield _case("head-size", str(dim), DECODE, dim=dim)
    yield _case("head-size", "72-prefill", PREFILL, dim=72)
    yield _case("head-size", "192-128", PREFILL, dim=192, dim_v=128)
    for group in (1, 3, 5, 7, 71):
        yield _case("group", str(group), EXTEND, q_lens=(1, 1, 3), heads=2 * group)
    for page_size in (1, 3, 48, 256):
        yield _case("page-size", str(page_size), DECODE, page_size=page_size)
    yield _case("page-size", "1-extend", EXTEND, page_size=1)
    yield _case("page-size", "128-extend", EXTEND, q_lens=(5, 1, 140), k_lens=(37, 1, 300), page_size=128, dim=128)


def _scores() -> Iterator[Case]:
    yield _ramp("window", "ramp", 1, (100,), (84.5,), window=(31, 0))
    yield _ramp("window", "own-value", 2, (5,), (4, 5), window=(0, 0))
    yield _case("window", "extend", EXTEND, window=(20, 0))
    yield _case("window", "both-sides", PREFILL, causal=False, window=(3, 2))
    yield _case("window", "left-only", PREFIXED, causal=False, window=(4, -1))
    yield _ramp("chunk", "ramp", 3, (9,), (6, 6.5, 9), chunk=4)
    yield _case("chunk", "extend", EXTEND, chunk=32)
    yield _case("chunk", "not-causal", PREFIXED, q_lens=(9, 5, 2), chunk=7, causal=False)
    yield _case("alibi", "extend", EXTEND, alibi="by sequence", softcap=1.5, window=(40, 0))
    yield _case("alibi", "long-decode", DECODE, k_lens=(937, 0, 6), alibi="by head", leftpad=(3, 0, 1))
    yield _case("alibi", "both-ways", PREFILL, alibi="by head", causal=False)
    # Ranges that overlap, begin among the cached keys, pass the last key, or are padding.
    spans = ((70, 140), (20, 75), (9, 2), (150, 2**31 - 1)), ((-5, 3),), ((100, 300),)
    images = replace(EXTEND, q_lens=(130, 7, 1), k_lens=(170, 5, 200), spans=spans, freed_pages=True)
    yield _case("spans", "causal", images)
    yield _case("spans", "window", images, window=(8, 0))
    yield _case("spans", "window-holds", images, window=(8, 0), clamp_spans=True)
    yield _case("spans", "chunk-verify", images, q_lens=(3, 2, 1), k_lens=(141, 4, 290), chunk=16)
    yield _case("spans", "none", PREFILL, spans=((),) * len(PREFILL.q_lens))
    yield _case("softcap", "decode", DECODE, softcap=1.5, scale=0.5)
    yield _case("softcap", "varlen", PREFILL, softcap=1.5, scale=0.5)
    for splits in (1, 3):
        yield _ramp("sinks", f"ramp-{splits}-splits", 1, (3,), (1.5,), sinks=_BF16, num_splits=splits)
    yield _case("sinks", "long-window", DECODE, k_lens=(937, 0, 6), sinks=_BF16, window=(600, 0), num_splits=3)
    yield _case("sinks", "empty-rows", EXTEND, q_lens=(4, 3, 1), sinks=_FP32)
    yield _case("sinks", "varlen", PREFILL, sinks=_BF16)
    for name, offset in (("high", 81920.0), ("low", -81920.0), ("below-1e5", -1048576.0)):
        yield _case("large-scores", name, EXTEND, strict=True, score_offset=offset)
    yield _case("large-scores", "split", DECODE, strict=True, score_offset=-1048576.0, k_lens=(700, 1, 3), num_splits=4)


def _appends() -> Iterator[Case]:
    yield _case("append", "dense", APPEND)
    yield _case("append", "one-length", APPEND, k_lens=(0,) * 3, lengths="int")
    yield _case("append", "paged-ragged", EXTEND, k_lens=(30, 0, 80), new_lens=(5, 1, 70), packed_new=True)
    yield _case("append", "batch-idx-leftpad", APPEND, batch_idx=True, leftpad=(5, 0, 9))
    yield _case("append", "into-fp8", APPEND, cache_dtype=_E4M3, descales="kv")
    yield _case("append", "saturates", APPEND, cache_dtype=_E4M3, descales="kv", values="saturating")
    yield _case("rotary", "interleaved", APPEND, rotary_dim=64)
    yield _case("rotary", "halves-of-a-part", APPEND, rotary_dim=32, interleaved=False)
    yield _case("rotary", "not-causal", APPEND, rotary_dim=64, causal=False)
    yield _case("rotary", "seqlens", APPEND, rotary_dim=64, rotary_seqlens=True, page_size=16)


def _fp8() -> Iterator[Case]:
    yield _case("fp8", "descales", EXTEND, dtype=_E4M3, descales="qkv")
    yield _case("fp8", "varlen", PREFILL, dtype=_E4M3, descales="qkv")
    yield _case("fp8", "stride-0-descales", EXTEND, dtype=_E4M3, descales="qkv", descale_form="broadcast")
    yield _case("fp8", "cache", DECODE, cache_dtype=_E4M3, descales="kv")
    yield _case("fp8", "cache-without-descales", DECODE, cache_dtype=_E4M3)
    for name, dtype in _OTHER_FP8.items():
        yield _case("fp8", f"cache-{name}", DECODE, cache_dtype=dtype, descales="kv")
    yield _case("fp8", "descales-on-bf16", DECODE, descales="qkv")


def _mla() -> Iterator[Case]:
    yield _case("qv", "decode", ABSORBED)
    yield _case("qv", "extend", ABSORBED, q_lens=(5, 1, 9), page_size=64)
    yield _case("qv", "separate-caches", ABSORBED, layout="head_major", page_size=16)
    yield _case("qv", "fp8-cache", ABSORBED, q_lens=(5, 1, 9), cache_dtype=_E4M3, descales="kv")
    yield _case("qv", "varlen", PREFIXED, qv=True, dim_v=256)
    yield _case("qv", "only", ABSORBED, only_qv=True)
    yield _case("mla", "decode", LATENT)
    yield _case("mla", "fp16", LATENT, dtype=_FP16)
    yield _case("mla", "long", LATENT, k_lens=(1100, 0, 64))
    yield _case("mla", "verify", LATENT, q_lens=(2, 2, 2), k_lens=(1, 0, 70), scale=0.1)
    yield _case("mla", "not-causal", LATENT, q_lens=(2, 2, 2), causal=False)
    yield _case("mla", "128-heads", LATENT, heads=128)
    yield _case("mla", "sink", LATENT, k_lens=(37, 0, 150), sinks=_FP32)
    yield _case("mla", "other-sizes", LATENT, heads=5, dim=96, dim_v=64, page_size=3)
    yield _case("mla-fp8", "q-and-cache", LATENT, function=MLA_FP8, k_lens=(37, 0, 150), dtype=_E4M3, descales="qk")
    yield _case("mla-fp8", "verify", LATENT, q_lens=(2, 2, 2), cache_dtype=_E4M3, descales="k")
    yield _case("mla-fp8", "no-scale", LATENT, function=MLA_QUANTIZATION, cache_dtype=_E4M3)
    for name, dtype in _OTHER_FP8.items():
        yield _case("mla-fp8", name, LATENT, function=MLA_QUANTIZATION, cache_dtype=dtype, descales="k")
    yield _case("sparse-decode", "656-bytes", SPARSE_DECODE)
    yield _case("sparse-decode", "sink-and-lengths", SPARSE_DECODE, queries=2, sinks=True, topk_length=True)
    yield _case("sparse-decode", "sink", SPARSE_DECODE, sinks=True)
    yield _case("sparse-decode", "odd-sizes", SPARSE_DECODE, heads=5, topk=37)
    yield _case("sparse-decode", "bf16-cache", SPARSE_DECODE, cache_dtype=None)
    yield _case("sparse-prefill", "plain", SPARSE_PREFILL)
    yield _case("sparse-prefill", "sink-and-lengths", SPARSE_PREFILL, sinks=True, topk_length=True)
    yield _case("sparse-prefill", "base-2", SPARSE_PREFILL, log2=True, sinks=True)
    yield _case("sparse-prefill", "odd-sizes", SPARSE_PREFILL, heads=5, topk=37)


def _shared_prefixes() -> Iterator[Case]:
    def case(name: str, **changes: Any) -> Case:
        return _case("shared-prefix", name, SHARING, **changes)

    yield case("pair", q_lens=(1, 1, 1), k_lens=(150, 20, 129), prefixes=((0, 128), (1, 0), (0, 128)))
    yield case("groups")
    yield case("long", q_lens=(1,) * 20, k_lens=tuple(range(1100, 1120)), prefixes=((0, 1100),) * 20, page_size=1)
    # The first queries of some don't see all the shared keys.
    yield case("verify", q_lens=(4, 3, 1, 5, 0, 2, 4, 40, 3), page_size=3, sinks=_BF16, softcap=1.5, batch_idx=True)
    yield case("window", window=(400, 0), freed_pages=True)
    yield case("leftpad-alibi", leftpad=(0, 5, 0, 0, 5, 7, 0, 5, 0), alibi="by sequence")
    yield case("append", new_lens=(1,) * 9, rotary_dim=32)
    yield case("fp8", cache_dtype=_E4M3, descales="kv", descale_form="broadcast")
    yield case("own-descales", dtype=_E4M3, descales="qkv")
    yield case("mla", function=MLA, heads=16, kv_heads=1, dim=576, dim_v=512, page_size=64)


def _v4() -> Iterator[Case]:
    yield _case("v4", "two-caches", V4_DECODE, queries=2, sinks=True, topk_length=True, layout="fused", out=True)
    yield _case("v4", "64-heads", V4_DECODE, heads=64, topk=128, extra_topk=64, sinks=True, topk_length=True)
    yield _case("v4", "window-only", V4_DECODE, heads=64, topk=128, extra_topk=None)
    yield _case("v4", "unaligned", V4_DECODE, page_size=3, extra_page_size=1, layout="unaligned")
    yield _case("v4", "fp16", V4_DECODE, dtype=_FP16)
    yield _case("v4", "plain-caches", V4_DECODE, cache_dtype=None)
    yield _case("v4", "656-bytes", V4_DECODE, kv_format="V32", dim=576)
    yield _case("v4", "no-rope", V4_DECODE, kv_format="V32_NO_ROPE")
    yield _case("v4", "v41-and-fp4", V4_DECODE, kv_format="V41", extra_format="V41_FP4")
    yield _case("v4", "v41-and-fp4-legacy", V4_DECODE, kv_format="V41", extra_format="V41_FP4", use_legacy=True)
    yield _case("v4", "nvfp4", V4_DECODE, kv_format="nvfp4_ds_mla", dim=576, extra_topk=None)


def _indexer() -> Iterator[Case]:
    yield _case("logits", "packed", Logits(), clean=True)
    yield _case("logits", "relative", Logits(), relative=True, heads=32, layout="fused")
    yield _case("logits", "later-spelling", Logits(), later_spelling=True, logits_dtype=_BF16, layout="head_major")
    yield _case("logits", "odd-sizes", Logits(), heads=5, dim=40, layout="unaligned")
    yield _case("logits", "mxfp4", Logits(), later_spelling=True, fp4=True, heads=32)
    yield _case("paged-logits", "decode", PAGED_LOGITS)
    yield _case("paged-logits", "verify", PAGED_LOGITS, queries=3, heads=32, later_spelling=True, layout="fused")
    yield _case("paged-logits", "last-lengths", PAGED_LOGITS, queries=2, last_lengths_only=True, clean=True)
    yield _case("paged-logits", "odd-sizes", PAGED_LOGITS, heads=72, dim=20, page_size=3, layout="unaligned")
    yield _case("paged-logits", "mxfp4", PAGED_LOGITS, later_spelling=True, fp4=True, heads=32)
    yield _case("topk", "ties", Topk(), lengths=(9000, 0, 2048, 2049), k=2048, scores="ties", row_starts=True)
    yield _case("topk", "close", Topk(), lengths=(17000, 5000), k=512, scores="close")
    yield _case("topk", "extreme", Topk(), lengths=(700, 1100, 350, 500), k=333, scores="extreme", layout="unaligned")
    yield _case("topk", "page-table", Topk(), page_size=64, out=True, positions=True, layout="fused")
    yield _case("topk", "row-to-batch", Topk(), page_size=3, row_to_batch=True, row_starts=True)
    yield _case("topk", "offsets", Topk(), offsets=True, k=1, dtype=_BF16)


def _merges() -> Iterator[Case]:
    yield _case("merge", "base-e", Merge())
    yield _case("merge", "base-2", Merge(), base2=True)
    yield _case("merge", "fp32", Merge(), dtype=_FP32, dim=72)
    yield _case("merge", "given-outputs", Merge(), outputs="given", layout="head_major")
    yield _case("merge", "in-place", Merge(), outputs="in_place")
    yield _case("merge", "large-lse", Merge(), lse_offset=-1e4)


_KINDS = _layouts, _sizes, _scores, _appends, _fp8, _mla, _shared_prefixes, _v4, _indexer, _merges
CASES = tuple(case for kind in _KINDS for case in kind())
