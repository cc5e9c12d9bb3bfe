"""Calls at the places where some vendor kernel changes path, beyond the conformance cases."""

from dataclasses import replace

import torch

from attn_hal.conformance import Logits
from attn_hal.conformance.cases import (
    ABSORBED,
    DECODE,
    DENSE,
    EXTEND,
    LATENT,
    PAGED_LOGITS,
    PREFILL,
    PREFIXED,
    SPARSE_DECODE,
    SPARSE_PREFILL,
)

_E4M3 = torch.float8_e4m3fn
_LONG = {"q_lens": (130, 1, 70), "k_lens": (700, 1, 257)}

EDGES = {
    **{
        f"whole-tiles-{dim}-page-{page}": replace(EXTEND, dim=dim, page_size=page, **_LONG)
        for dim, page in ((64, 128), (64, 192), (96, 144), (128, 64), (128, 128), (128, 256), (192, 96), (256, 80))
    },
    "whole-tiles-not-causal": replace(EXTEND, dim=128, page_size=160, causal=False, **_LONG),
    "whole-tiles-fp8": replace(EXTEND, dim=128, page_size=192, dtype=_E4M3, descales="qkv", **_LONG),
    "whole-tiles-qv": replace(ABSORBED, heads=128, page_size=64),
    "whole-tiles-dense-cache": replace(DENSE, q_lens=(70, 70), k_lens=(125, 71), dim=128),
    "batched-page-64": replace(DECODE, packed_q=False, page_size=64, dim=128, k_lens=(37, 0, 300)),
    "batched-page-256": replace(DECODE, packed_q=False, page_size=256, dim=128, k_lens=(37, 0, 600)),
    "batched-verify-page-256": replace(DENSE, page_size=256, k_lens=(1, 0, 600)),
    "one-kv-head-extend": replace(EXTEND, kv_heads=1, q_lens=(5, 3, 70), k_lens=(2, 0, 150)),
    "shared-first-page": replace(DECODE, q_lens=(1,) * 5, k_lens=(0, 0, 0, 0, 20)),
    "one-sequence": replace(DECODE, q_lens=(1,), k_lens=(900,), kv_heads=1),
    "uneven-single-queries": replace(DECODE, q_lens=(1, 0, 1), k_lens=(5, 0, 9)),
    "varlen-single-queries": replace(PREFILL, q_lens=(1, 0, 1), k_lens=(5, 0, 9)),
    "varlen-empty-rows": replace(PREFIXED, q_lens=(9, 3, 2), k_lens=(4, 0, 300)),
    "varlen-sinks": replace(PREFIXED, q_lens=(9, 3, 2), k_lens=(4, 0, 150), sinks=torch.float32),
    "sinks-above-every-score": replace(EXTEND, sinks=torch.bfloat16, score_offset=-8192.0, num_splits=2),
    "sinks-batched": replace(DENSE, sinks=torch.bfloat16, lse=False),
    "hint-too-small": replace(EXTEND, max_seqlen="wrong"),
    "varlen-hint-too-small": replace(PREFIXED, max_seqlen="wrong"),
    "freed-pages": replace(EXTEND, window=(100, 0), freed_pages=True, **_LONG),
    "right-window": replace(PREFIXED, causal=False, window=(-1, 1)),
    "right-window-paged": replace(EXTEND, causal=False, window=(-1, 3)),
    "window-of-the-table": replace(DECODE, window=(10_000, 0)),
    "one-descale": replace(EXTEND, dtype=_E4M3, descales="qkv", descale_form="single"),
    "fp8-decode": replace(DECODE, dtype=_E4M3, descales="kv", dim=128, k_lens=(37, 0, 900)),
    "192-128-paged": replace(EXTEND, dim=192, dim_v=128),
    "batched-into-out": replace(DENSE, out=True),
    "mla-into-out": replace(LATENT, q_lens=(2, 2, 2), out=True),
    "sparse-decode-into-out": replace(SPARSE_DECODE, out=True),
    "sparse-prefill-into-out": replace(SPARSE_PREFILL, out=True),
    "pages-of-64-decode": replace(DECODE, page_size=64, q_lens=(1, 0, 1, 1), k_lens=(70, 9, 0, 200)),
    "pages-of-64-verify": replace(EXTEND, page_size=64, q_lens=(4, 2, 4), k_lens=(70, 1, 200)),
    "pages-of-64-extend": replace(EXTEND, page_size=64, q_lens=(40, 0, 70), k_lens=(30, 5, 200)),
    "pages-of-64-window": replace(DECODE, page_size=64, window=(20, 0), sinks=torch.bfloat16),
    "pages-of-64-fp8-cache": replace(DECODE, page_size=64, cache_dtype=_E4M3, descales="k", descale_form="broadcast"),
    "pages-of-256-decode": replace(DECODE, page_size=256, q_lens=(1, 0, 1, 1), k_lens=(70, 9, 0, 300)),
    "pages-of-256-extend": replace(EXTEND, page_size=256, k_lens=(3, 0, 300), window=(100, 0)),
    "fnuz-one-descale": replace(EXTEND, dtype=torch.float8_e4m3fnuz, descales="qkv", descale_form="broadcast"),
    "zero-scale": replace(DECODE, scale=0.0),
    "negative-scale": replace(PREFILL, scale=-0.2),
    "mla-empty-rows": replace(LATENT, q_lens=(2, 2, 2), k_lens=(1, 0, 65)),
    "mla-one-sequence": replace(LATENT, q_lens=(1,), k_lens=(3000,)),
    "mla-5-heads": replace(LATENT, heads=5, q_lens=(3, 3, 3)),
    "mla-fused": replace(LATENT, layout="fused"),
    "mla-head-major": replace(LATENT, q_lens=(2, 2, 2), layout="head_major"),
    # On larger scores, FlashMLA's own rounding takes its LSE just past the tolerance.
    "sparse-decode-sink": replace(SPARSE_DECODE, queries=2, heads=128, sinks=True, scale=0.03),
    "sparse-decode-head-major": replace(SPARSE_DECODE, queries=2, layout="head_major"),
    "sparse-prefill-fused": replace(SPARSE_PREFILL, heads=128, layout="fused"),
    "sparse-prefill-base-2": replace(SPARSE_PREFILL, log2=True),
    "logits-unaligned": Logits(layout="unaligned", relative=True),
    "logits-one-row": Logits(ranges=((5, 77),), keys=77, dim=64),
    "logits-backwards": Logits(ranges=((290, 3),) * 4 + ((400, 500), (10, 999)), relative=True),
    "paged-logits-half": replace(PAGED_LOGITS, later_spelling=True, logits_dtype=torch.float16, layout="head_major"),
    "paged-logits-all-empty": replace(PAGED_LOGITS, lengths=(0, 0), queries=2, clean=True),
}
