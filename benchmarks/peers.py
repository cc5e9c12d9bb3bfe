"""`attn-hal bench` with the real FlashAttention 3, FlashMLA, FlashInfer and DeepGEMM beside our providers.

    python benchmarks/peers.py FOLDER [the options of attn-hal bench]

FOLDER holds, at any depth, the three binaries of vLLM's wheel that docs/benchmarks.md names. FlashInfer, DeepGEMM and
vLLM's Triton attention take part if they can be imported. It all needs a Hopper GPU.
"""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
import typer

from attn_hal.bench import Contender, Inputs, NotApplicable
from attn_hal.bench.contenders import Call
from attn_hal.bench.workload import LOGITS_CALLS, SPARSE_CALLS
from attn_hal.cli.bench import bench

LIBRARIES = ("_vllm_fa3_C", "_flashmla_C", "_flashmla_extension_C")


def fa3(x: Inputs, planned: bool = True) -> Call:
    """FA3 picks its own splits and packing. MLA reaches it as 64-wide q·k plus 512-wide q_v·v."""
    w, ops = x.workload, torch.ops._vllm_fa3_C
    if w.call in SPARSE_CALLS or x.step or (w.call == "mla" and w.fp8):
        raise NotApplicable("has no sparse or FP8 MLA")
    q, k, v, q_v = x.split_latent() if x.v is None else (x.q.to(x.k.dtype), x.k, x.v, None)
    paged = x.page_table is not None
    cu_seqlens_k, seqused_k = (None, x.kv_lengths) if paged else (x.cu_seqlens_k, None)
    left, right = (w.window, 0) if w.window >= 0 else (-1, -1)
    plan = None
    if planned:
        plan = ops.get_scheduler_metadata(
            w.batch, x.max_q, x.max_kv, w.heads, w.kv_heads, q.shape[-1], w.dim_v, q.dtype,
            x.kv_lengths, x.cu_seqlens_q, cu_seqlens_k,
            None, None, None,  # cu_seqlens_k_new, seqused_q, leftpad_k
            w.page if paged else None,
            0,  # max_seqlen_k_new
            w.causal, left, right,
            bool(w.softcap), 0, None, 0,  # has_softcap, num_splits, pack_gqa, sm_margin
        )  # fmt: skip
    return functools.partial(
        ops.fwd,
        q, k, v,
        None, None, q_v, None,  # k_new, v_new, q_v, out
        x.cu_seqlens_q, cu_seqlens_k,
        None, None, seqused_k,  # cu_seqlens_k_new, seqused_q, seqused_k
        x.max_q, x.max_kv, x.page_table,
        None, None, None, None, None,  # kv_batch_idx, leftpad_k, rotary_cos, rotary_sin, seqlens_rotary
        x.descale, x.descale, x.descale,
        x.scale, w.causal, left, right,
        float(w.softcap), True,  # softcap, is_rotary_interleaved
        plan, 0, None, 0,  # scheduler_metadata, num_splits, pack_gqa, sm_margin
        x.sinks,
        1, 0, None,  # cp_world_size, cp_rank, cp_tot_seqused_k
    )  # fmt: skip


def flash_mla(x: Inputs) -> Call:
    """A first call makes the plan, which the timed calls reuse."""
    w, ops = x.workload, torch.ops._flashmla_C
    if w.call == "sparse-prefill":
        return functools.partial(ops.sparse_prefill_fwd, x.q, x.k, x.indices, x.scale, w.dim_v, None, None, None)
    if w.call not in ("mla", "sparse-decode", "v4-decode") or w.page != 64 or w.mix:
        raise NotApplicable("takes only MLA on pages of 64, with queries of one length")
    dense = x.k, w.dim_v, x.kv_lengths, x.page_table, x.scale, w.causal
    if w.fp8:
        ops = torch.ops._flashmla_extension_C
        plan = ops.get_mla_decoding_metadata_dense_fp8(x.kv_lengths, x.max_q * w.heads, 1)
        descale = torch.ones(1, device=x.q.device)
        return functools.partial(ops.fwd_kvcache_mla_fp8, x.q.to(x.k.dtype), *dense, *plan, descale, descale)

    def call(plan: Any = None, splits: Any = None) -> Any:
        if w.call == "mla":
            return ops.dense_decode_fwd(x.q, *dense, plan, splits, None)
        v4 = x.step.keywords if x.step else {}
        return ops.sparse_decode_fwd(
            x.q, v4.get("k_cache", x.k), v4.get("indices", x.indices),
            None, v4.get("attn_sink"),  # topk_length, attn_sink
            plan, splits,
            v4.get("extra_k_cache"), v4.get("extra_indices_in_kvcache"), None,  # the last is extra_topk_length
            w.dim_v, x.scale, None, False,
        )  # fmt: skip

    return functools.partial(call, *call()[2:])


def deep_gemm(x: Inputs) -> Call:
    """Its later spelling, which is ours too. The plan is made beforehand."""
    import deep_gemm as real

    w = x.workload
    if x.step is None or w.call not in LOGITS_CALLS or w.heads not in (32, 64) or w.dim not in (32, 64, 128):
        raise NotApplicable("takes only the indexer's logits, with 32 or 64 heads of size 32, 64 or 128")
    given = x.step.keywords
    if w.call == "logits":
        return functools.partial(real.fp8_fp4_mqa_logits, **given)
    if w.page not in (32, 64) or x.max_q not in (1, 2, 4):
        raise NotApplicable("takes only pages of 32 or 64, and 1, 2 or 4 tokens")
    clusters = real.get_num_sms() // (2 if x.max_q == 4 else 1)
    plan = real.get_paged_mqa_logits_metadata(given["context_lens"], w.page, clusters)
    return functools.partial(real.fp8_fp4_paged_mqa_logits, **given | {"schedule_meta": plan})


def torch_topk(x: Inputs) -> Call:
    w = x.workload
    if w.call != "topk" or {*w.kv_lengths} != {w.kv} or x.max_q > 1 or w.topk > w.kv:
        raise NotApplicable("takes only a top-k of whole rows")
    return lambda: torch.topk(x.q, w.topk, sorted=False).indices


def load_peers(folder: str | Path) -> list[Contender]:
    """FA3 runs with a plan made beforehand and without one, and the faster counts."""
    for name in LIBRARIES:
        path = next(Path(folder).rglob(f"{name}.*so"), None)
        if path is None:
            raise FileNotFoundError(f"there is no {name}.abi3.so under {folder}")
        torch.ops.load_library(str(path))
    peers = [
        Contender("FA3", fa3, variant="planned beforehand"),
        Contender("FA3", functools.partial(fa3, planned=False), variant="plans in the call"),
        Contender("FlashMLA", flash_mla),
        Contender("torch.topk", torch_topk),
    ]
    if importlib.util.find_spec("deep_gemm"):
        peers.append(Contender("DeepGEMM", deep_gemm))
    if importlib.util.find_spec("flashinfer"):
        from flashinfer_peers import PEERS

        peers += PEERS
    if importlib.util.find_spec("vllm") and importlib.util.find_spec("vllm.triton_utils"):
        from vllm_peers import PEERS

        peers += PEERS
    return peers


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability()[0] != 9:
        sys.exit("Error: these builds of FA3 and FlashMLA need a Hopper GPU")
    try:
        peers = load_peers(sys.argv[1])
    except OSError as error:
        sys.exit(f"Error: {error}")
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(bench)
    app(sys.argv[2:], obj=peers)


if __name__ == "__main__":
    main()
