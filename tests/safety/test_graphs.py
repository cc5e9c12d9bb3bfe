"""CUDA graphs as engines use them: captured at length 1 on a one-column view of the table, replayed at any length."""

from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal import flash_mla
from attn_hal.conformance import Topk, compare, oracle, verify
from attn_hal.conformance.attention import MLA_QUANTIZATION
from attn_hal.conformance.cases import ABSORBED, APPEND, DECODE, EXTEND, LATENT, PAGED_LOGITS
from attn_hal.conformance.judge import require_unchanged
from tests.safety.kernels import ONE_CALL_PER_KERNEL, assert_same_bits, served

LONG = (30_000, 1, 4100)
FP8 = torch.float8_e4m3fn


def capture(call):
    """As engines do, after two calls on the capturing stream. So a vendor's call has been recorded by then."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            served(call).run()
    with torch.cuda.graph(graph, stream=stream):
        results = call.run()
    return graph, results


def run_other_work():
    """Calls of other sizes, then NaN in whatever memory they freed."""
    for lengths in ((9000,), (700,) * 40):
        replace(DECODE, q_lens=(1,) * len(lengths), k_lens=lengths).build("cuda").run()
    torch.cuda.empty_cache()
    return [torch.full((2**size,), float("nan"), device="cuda") for size in range(6, 25)]


REPLAYS = {
    "decode": replace(DECODE, k_lens=LONG),
    "one-sequence": replace(DECODE, q_lens=(1,), k_lens=LONG[:1]),
    "page-1": replace(DECODE, k_lens=LONG, page_size=1),
    "extend": replace(EXTEND, k_lens=LONG, max_seqlen="none"),
    "append": replace(APPEND, k_lens=LONG, page_size=16),
    "qv": replace(ABSORBED, k_lens=LONG),
}


@pytest.mark.parametrize("spec", REPLAYS.values(), ids=REPLAYS)
def test_captured_short_and_replayed_long(spec, gpu_target):
    long = spec.build("cuda")
    before, table, lengths = long.clone(), long.arguments["page_table"], long.arguments["cache_seqlens"]
    buffer, length_buffer = torch.zeros_like(table), torch.ones_like(lengths)
    graph, results = capture(long.replace(page_table=buffer[:, :1], cache_seqlens=length_buffer))
    poison = run_other_work()
    for name in ("k_cache", "v_cache"):
        long.arguments[name].copy_(before.arguments[name])  # Capturing an append wrote to page 0.
    buffer.copy_(table)
    length_buffer.copy_(lengths)
    graph.replay()
    oracle.append(before.arguments)
    compare(before, results)
    require_unchanged(long, before)
    assert all(tensor.isnan().all() for tensor in poison), "the graph wrote to memory that had been freed"


@pytest.mark.parametrize("queries", [1, 4], ids=["decode", "verify"])
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_the_dcu_backend_sequence(queries, fp8, gpu_target):
    """It plans for one token whatever it verifies, copies the plan into buffers, and pads its tables with -1."""
    spec = replace(LATENT, q_lens=(queries,) * 3, k_lens=LONG)
    long = (replace(spec, function=MLA_QUANTIZATION, cache_dtype=FP8) if fp8 else spec).build("cuda")
    max_batch, batch, table = 8, 3, long.arguments["block_table"]
    table_buffer = table.new_full((max_batch, table.shape[1] + 40), -1)
    length_buffer = table.new_ones(max_batch)
    plan_buffer, split_buffer = flash_mla.get_mla_metadata(length_buffer, spec.heads, 1)

    def prepare(lengths):
        plan, splits = flash_mla.get_mla_metadata(lengths, spec.heads, 1)
        plan_buffer.copy_(plan)
        split_buffer[: batch + 1].copy_(splits)
        length_buffer[:batch].copy_(lengths)

    prepare(table.new_ones(batch))
    table_buffer[:batch, 0] = table[:, 0]
    graph, results = capture(
        long.replace(
            block_table=table_buffer[:batch, :1],
            cache_seqlens=length_buffer[:batch],
            tile_scheduler_metadata=plan_buffer,
            num_splits=split_buffer[: batch + 1],
        )
    )
    table_buffer[:batch, : table.shape[1]] = table.masked_fill(table > 2**20, -1)
    for lengths in (LONG, (65, 0, 4100), (29_999, 1, 7)):
        prepare(table.new_tensor(lengths))
        graph.replay()
        compare(long.replace(cache_seqlens=table.new_tensor(lengths)), results)


@pytest.mark.parametrize("name", ONE_CALL_PER_KERNEL)
def test_every_kernel_replays_without_the_host(name, gpu_target):
    call = ONE_CALL_PER_KERNEL[name].build("cuda")
    graph, results = capture(call)
    eager = verify(call)
    for result in results:
        result.fill_(float("nan") if result.is_floating_point() else -7)
    graph.replay()
    assert_same_bits(results, eager)


def test_two_graphs_replay_at_once(gpu_target):
    """Graphs must not share scratch memory, with each other or with eager calls."""
    calls = [replace(DECODE, k_lens=LONG, seed=seed).build("cuda") for seed in range(3)]
    graphs, expected = [capture(call) for call in calls[:2]], [call.run() for call in calls]
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(30):
        torch.cuda.synchronize()
        for stream, (graph, _) in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000)  # So that the host gets ahead, and they start together.
                graph.replay()
        torch.cuda._sleep(100_000)
        eager = calls[2].run()
        torch.cuda.synchronize()
        for results, right in zip([graphs[0][1], graphs[1][1], eager], expected, strict=True):
            assert_same_bits(results, right)


@pytest.mark.gpu
def test_torch_refuses_capture_and_names_what_to_install():
    call = DECODE.build("cuda")
    with attn_hal.use("torch"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        call.arguments["q"].add_(0)  # torch warns of an empty graph.
        with pytest.raises(attn_hal.UnsupportedError, match="Install the Triton"):
            call.run()


def test_the_live_check_stands_aside(gpu_target, live_check):
    call = DECODE.build("cuda")
    graph, results = capture(call)
    graph.replay()
    compare(call, results)


@pytest.mark.parametrize(
    ("spec", "table", "lengths"),
    [
        (replace(PAGED_LOGITS, lengths=LONG, queries=2), "block_table", "context_lens"),
        (Topk(LONG, k=2048, page_size=64), "page_table", "lengths"),
    ],
    ids=["logits", "topk"],
)
def test_the_indexer_captured_short_and_replayed_long(spec, table, lengths, gpu_target):
    long = spec.build("cuda")
    pages, counts = torch.zeros_like(long.arguments[table]), torch.ones_like(long.arguments[lengths])
    graph, results = capture(long.replace(**{table: pages[:, :1], lengths: counts}))
    pages.copy_(long.arguments[table])
    counts.copy_(long.arguments[lengths])
    graph.replay()
    compare(long, results)
