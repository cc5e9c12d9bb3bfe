"""`attn-hal bench` with vLLM's CPU attention kernel beside our providers.

    python benchmarks/cpu_peer.py LIBRARY [the options of attn-hal bench]

LIBRARY is `_C.abi3.so` from a CPU build of vLLM for this torch. docs/benchmarks.md says where to get it. It needs AMX.
"""

import sys

import torch
import typer
from torch import Tensor

from attn_hal.bench import Contender, Inputs, NotApplicable
from attn_hal.bench.contenders import Call
from attn_hal.cli.bench import bench
from attn_hal.detect import probe

BLOCK = 128  # vLLM's default on a CPU
HEAD_SIZES = (32, 64, 96, 128, 160, 192, 224, 256, 512)


def _blocks(x: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """vLLM's table, and for each key the slot that holds it here and there. Sequences share blocks as they do pages."""
    keys = torch.arange(-(-max(x.workload.kv_lengths) // BLOCK) * BLOCK)
    used = keys < x.kv_lengths[:, None]
    if x.page_table is None:
        ours = x.cu_seqlens_k[:-1, None] + keys
    else:
        page = x.workload.page
        ours = x.page_table[:, (keys // page).clamp(max=x.page_table.shape[1] - 1)] * page + keys % page
    contents, table = ours.masked_fill(~used, -1).view(-1, BLOCK).unique(dim=0, return_inverse=True)
    table = torch.randperm(len(contents), generator=torch.Generator().manual_seed(0))[table].view(len(ours), -1)
    return table.int(), ours[used], (table[:, keys // BLOCK] * BLOCK + keys % BLOCK)[used]


def vllm(x: Inputs) -> Call:
    """It reads a cache of its own, packed for AMX beforehand."""
    w, ops = x.workload, torch.ops._C
    if x.v is None or w.dim != w.dim_v or w.dim not in HEAD_SIZES or x.q.dtype != torch.bfloat16:
        raise NotApplicable("takes only a bf16 q and heads of one size, a multiple of 32, and has no MLA")
    if w.fp8:
        raise NotApplicable("is about 5% from the exact answer on an FP8 cache, which is too far to judge others by")
    table, ours, theirs = _blocks(x)
    k, v = torch.zeros(int(table.max()) + 1, w.kv_heads, 2 * BLOCK, w.dim, dtype=x.k.dtype).chunk(2, dim=2)
    tokens = (each.flatten(0, -3)[ours] for each in (x.k, x.v))
    ops.cpu_attn_reshape_and_cache(*tokens, k, v, theirs, "amx")
    window = w.window + 1 if w.window >= 0 else -1
    plan = ops.get_scheduler_metadata(
        w.batch, w.heads, w.kv_heads, w.dim, x.kv_lengths, x.q.dtype, x.cu_seqlens_q, w.causal, window, "amx",
        True, None,  # enable_kv_split, dynamic_causal
    )  # fmt: skip

    def call() -> Tensor:
        out = torch.empty_like(x.q)
        ops.cpu_attention_with_kv_cache(
            x.q, k, v, out, x.cu_seqlens_q, x.kv_lengths, x.scale, w.causal,
            None, window, table, float(w.softcap), plan, x.sinks,  # the first is alibi_slopes
            None,  # dynamic_causal
        )  # fmt: skip
        return out

    return call


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    if probe(torch.device("cpu")).kind != "amx":
        sys.exit("Error: this build of vLLM's kernel needs a CPU with AMX")
    try:
        torch.ops.load_library(sys.argv[1])
    except OSError as error:
        sys.exit(f"Error: {error.__cause__ or error}")
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(bench)
    app(["--device", "cpu", *sys.argv[2:]], obj=[Contender("vLLM", vllm)])


if __name__ == "__main__":
    main()
