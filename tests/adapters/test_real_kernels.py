"""The adapters on the real vendor packages, where those are installed. `attn-hal check` runs the conformance cases."""

from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.cli.check_worker import judge
from attn_hal.conformance import Case, Logits, compare, verify
from attn_hal.conformance.cases import (
    DECODE,
    DENSE,
    EXTEND,
    LATENT,
    PAGED_LOGITS,
    PREFILL,
    SPARSE_DECODE,
    SPARSE_PREFILL,
)
from attn_hal.hal.resolver import obstacle_of
from tests.adapters.edges import EDGES
from tests.conftest import missing
from tests.safety.kernels import served
from tests.strides import with_odd_strides

_ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("flash_mla", "vllm", "sgl_kernel", "flash_attn")]
_KINDS = {
    "decode": DECODE,
    "batched": replace(DECODE, packed_q=False, page_size=64),
    "extend": EXTEND,
    "dense-cache": DENSE,
    "varlen": PREFILL,
    "mla": LATENT,
    "sparse-decode": SPARSE_DECODE,
    "sparse-prefill": SPARSE_PREFILL,
}


def _usable(config, provider):
    device = torch.device("cpu") if provider == "ipex" else torch.device("cuda", 0)
    if obstacle := obstacle_of(provider, device):
        missing(config, provider, f"{provider}: {obstacle}")
    return device


@pytest.fixture(params=_ON_GPU)
def vendor(request):
    _usable(request.config, request.param)
    with attn_hal.use(request.param):
        yield request.param


def _captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call.run()


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.parametrize(
    "provider", [*_ON_GPU, *(pytest.param(name, marks=pytest.mark.gpu) for name in ("flashinfer", "deep_gemm")), "ipex"]
)
def test_edges(provider, name, pytestconfig):
    status, detail = judge(Case(name, "edges", EDGES[name]), provider, _usable(pytestconfig, provider))
    assert status != "WRONG", detail
    if status == "refused":
        pytest.skip("refused")


@pytest.mark.parametrize("kind", _KINDS)
def test_no_call_waits_for_the_device(vendor, kind):
    call = served(_KINDS[kind].build("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = call.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    compare(call, results)


@pytest.mark.parametrize("kind", _KINDS)
@pytest.mark.parametrize("warm", [False, True])
def test_graphs_and_eager_calls_share_no_unfilled_constant(vendor, kind, warm):
    verify(served(_KINDS[kind].build("cuda")))  # Loads the kernel, which a capture can't.
    call = replace(_KINDS[kind], scale=0.021 + warm / 100).build("cuda")  # Another scale is another plan.
    if warm:
        call.run()
    graph, results = _captured(call)
    verify(call)
    graph.replay()
    compare(call, results)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("spec", [replace(_KINDS["batched"], page_size=256), replace(DECODE, window=(900, 0)), LATENT])
def test_a_narrow_captured_table_replays_long(vendor, spec, batch):
    call = replace(spec, q_lens=(1,) * batch, k_lens=(3000, 1, 700)[:batch]).build("cuda")
    name = "block_table" if "block_table" in call.arguments else "page_table"
    lengths = call.arguments["cache_seqlens"].clamp(max=1)
    narrow = served(call.replace(**{name: call.arguments[name][:, :1]}, cache_seqlens=lengths))
    narrow.run()
    graph, results = _captured(narrow)
    lengths.copy_(call.arguments["cache_seqlens"])
    graph.replay()
    compare(call, results)


@pytest.mark.parametrize("stride", [0, 3])
@pytest.mark.parametrize(
    "spec",
    [
        replace(DECODE, q_lens=(1,), k_lens=(1,), kv_heads=1, page_size=1, packed_q=False),
        replace(PREFILL, heads=1, kv_heads=1),
        replace(LATENT, q_lens=(1,), k_lens=(9,)),
        replace(SPARSE_DECODE, batch=1),
        replace(SPARSE_PREFILL, batch=1),
    ],
)
def test_dimensions_of_size_one_carry_any_stride(vendor, spec, stride):
    call = spec.build("cuda")
    compare(call, served(with_odd_strides(call, stride)).run())


@pytest.mark.parametrize("kind", ["decode", "mla", "sparse-decode", "sparse-prefill"])
def test_offsets_past_two_to_the_31(vendor, kind):
    call = served(_KINDS[kind].build("cuda"))
    caches = {name: call.arguments[name] for name in ("k_cache", "v_cache", "kv") if name in call.arguments}
    small = next(iter(caches.values()))
    skipped = 2**31 // small[0].numel() + 1
    moved = {name: cache.new_empty((skipped + len(cache), *cache.shape[1:])) for name, cache in caches.items()}
    for name, cache in caches.items():
        moved[name][skipped:] = cache
    name = next(name for name in ("indices", "block_table", "page_table") if call.arguments.get(name) is not None)
    unit, places = small.shape[1] if name == "indices" else 1, call.arguments[name]
    moved[name] = torch.where((places >= 0) & (places < len(small) * unit), places + skipped * unit, -1)
    compare(call, served(call.replace(**moved)).run())


@pytest.mark.parametrize("batch", [1100, 4096])
@pytest.mark.parametrize("kind", ["decode", "mla"])
def test_many_sequences(vendor, kind, batch):
    call = replace(_KINDS[kind], q_lens=(1,) * 4, k_lens=(37, 1, 0, 150)).build("cuda")
    expected = verify(served(call))[0]
    rows = torch.arange(batch, device="cuda") % 4
    names = call.arguments.keys() & {"q", "page_table", "block_table", "cache_seqlens"}
    many = call.replace(**{name: call.arguments[name][rows] for name in names})
    if kind == "decode":
        many = many.replace(cu_seqlens_q=torch.arange(batch + 1, dtype=torch.int32, device="cuda"))
    torch.testing.assert_close(many.run()[0], expected[rows], atol=2e-2, rtol=2e-2)


def test_a_cache_shared_by_stride_zero(vendor):
    call = replace(DENSE, k_lens=(37,) * 3, lengths="implied").build("cuda")
    verify(
        served(
            call.replace(**{name: call.arguments[name][:1].expand(3, -1, -1, -1) for name in ("k_cache", "v_cache")})
        )
    )


_LLAMA = replace(DECODE, heads=32, kv_heads=8, dim=128, lse=False, ordinary=True)
_UNEVEN = {"q_lens": (1, 0, 1, 1, 1), "k_lens": (3000, 9, 0, 17, 256)}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec",
    [
        replace(_LLAMA, **_UNEVEN),
        replace(_LLAMA, page_size=64, packed_q=False, scale=0.2),
        replace(_LLAMA, heads=64, dim=64, window=(127, 0), sinks=torch.bfloat16, **_UNEVEN),
    ],
    ids=["pages-of-16", "pages-of-64", "window-and-sinks"],
)
def test_flashinfer_decodes_without_a_wait_and_in_a_graph(spec, pytestconfig):
    call = spec.build(_usable(pytestconfig, "flashinfer"))
    with attn_hal.use("flashinfer", ordinary_inputs=True):
        verify(call)
        graph, results = _captured(call)
    call.arguments["q"].neg_()
    graph.replay()
    compare(call, results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec",
    [Logits(clean=True), Logits(later_spelling=True), *(replace(PAGED_LOGITS, queries=count) for count in (1, 2, 3))],
    ids=["packed", "relative", "decode", "2-tokens", "3-tokens"],
)
def test_deep_gemm_scores_in_a_graph(spec, pytestconfig):
    call = spec.build(_usable(pytestconfig, "deep_gemm"))
    with attn_hal.use("deep_gemm"):
        verify(call)
        narrow = {"block_table": call.arguments["block_table"][:, :1]} if spec.page_size else {}
        graph, results = _captured(call.replace(**narrow))
    call.arguments["weights"].neg_()
    graph.replay()
    compare(call, results)
