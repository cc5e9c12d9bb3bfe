"""Steps on buffers that keep their addresses, as vLLM's runner makes them: a graph's replay equals an eager step.

On a CPU there is no graph, and only the eager step is checked. Nothing here needs vLLM's compiled ops.
"""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backend import CommonAttentionMetadata

import attn_hal
from attn_hal.engines.vllm import attention, mla
from tests.dialects.plain import offsets, plain

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
REQUESTS, PAGE, WIDTH, FP8 = 4, 16, 200, torch.float8_e4m3fn
K_SCALE, V_SCALE = 0.5, 2.0


@pytest.fixture(autouse=True)
def _our_kernels(device):
    torch.manual_seed(0)
    with attn_hal.use("native" if device == "cpu" else "triton"):
        yield


class Buffers:
    """Requests past a batch's own have no tokens and no keys, and tokens past its own have the slot -1."""

    def __init__(self, tokens, max_query_len, device):
        self.tokens, self.max_query_len = tokens, max_query_len
        self.offsets, self.lengths, self.table = (
            torch.zeros(shape, dtype=torch.int32, device=device)
            for shape in (REQUESTS + 1, REQUESTS, (REQUESTS, WIDTH))
        )
        self.slots = torch.zeros(tokens, dtype=torch.int64, device=device)

    def hold(self, q_lens, k_lens):
        """Returns the step, and the slots of each request's keys."""
        table, padding = torch.randperm(REQUESTS * WIDTH).view(REQUESTS, WIDTH), [0] * (REQUESTS - len(q_lens))
        keys = [(row[:, None] * PAGE + torch.arange(PAGE)).flatten()[:n] for row, n in zip(table, k_lens, strict=False)]
        self.offsets.copy_(offsets([*q_lens, *padding]))
        self.lengths.copy_(torch.tensor([*k_lens, *padding]))
        self.table.copy_(table)
        self.slots.fill_(-1)[: sum(q_lens)] = torch.cat([each[-n:] for each, n in zip(keys, q_lens, strict=True)])
        step = CommonAttentionMetadata(
            query_start_loc=self.offsets, query_start_loc_cpu=self.offsets.cpu(), num_reqs=REQUESTS,
            seq_lens=self.lengths, num_actual_tokens=self.tokens, max_query_len=self.max_query_len,
            max_seq_len=max(k_lens), block_table_tensor=self.table, slot_mapping=self.slots,
        )  # fmt: skip
        return step, keys


def _check_steps(builder, buffers, batches, forward, tensors, expected):
    """`tensors` are the cache and then the inputs, of which q is first. The graph is captured on the shortest keys."""
    (cache, *inputs), even = tensors, [buffers.tokens // REQUESTS] * REQUESTS
    captured, graph = builder.build_for_cudagraph_capture(buffers.hold(even, even)[0]), None
    forward(captured)
    if cache.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = forward(captured)
    for q_lens, k_lens in batches:
        step, keys = buffers.hold(q_lens, k_lens)
        metadata, count, before = builder.build(0, step), sum(q_lens), cache.clone()
        for each in inputs:
            each.normal_()
        out = forward(metadata)[:count]
        if graph:
            after = cache.clone()
            cache.copy_(before)
            graph.replay()
            assert torch.equal(replayed[:count], out)
            assert torch.equal(cache.view(torch.uint8), after.view(torch.uint8))
        queries = inputs[0][:count].cpu().split(q_lens)
        for found, q, slots in zip(out.cpu().split(q_lens), queries, keys, strict=True):
            right = expected(q[None], slots)[0][0]
            assert (found - right).norm() < 0.01 * right.norm()


def _layer(device):
    return SimpleNamespace(_k_scale=torch.tensor(K_SCALE, device=device), _v_scale=torch.tensor(V_SCALE, device=device))


@pytest.mark.parametrize(("window", "cache_dtype"), [(None, "auto"), (100, "fp8_e4m3")])
@pytest.mark.parametrize(
    ("tokens", "max_query_len", "batches"),
    [
        pytest.param(4, 1, [([1] * 4, [3000, 17, 1, 300]), ([1], [2049])], id="decode"),
        pytest.param(96, 96, [([1, 1, 4, 90], [3000, 1, 40, 700]), ([70], [70]), ([1, 1], [9, 2500])], id="mixed"),
    ],
)
def test_a_layer_with_its_cache_update(device, window, cache_dtype, tokens, max_query_len, batches):
    impl, layer = attention.Impl(8, 64, 64**-0.5, 2, None, window, cache_dtype), _layer(device)
    q, k, v = (torch.randn(tokens, heads, 64, device=device).bfloat16() for heads in (8, 2, 2))
    stored = torch.randn(REQUESTS * WIDTH, PAGE, 2, 128, device=device).to(q.dtype if cache_dtype == "auto" else FP8)
    cache = (stored if cache_dtype == "auto" else stored.view(torch.uint8)).transpose(1, 2)
    scales = torch.tensor([1, 1] if cache_dtype == "auto" else [K_SCALE, V_SCALE]).repeat_interleave(64)
    buffers = Buffers(tokens, max_query_len, device)

    def forward(metadata):
        impl.do_kv_cache_update(layer, k, v, cache, metadata.slot_mapping)
        return impl.forward(layer, q, k, v, cache, metadata, torch.empty_like(q))

    def expected(queries, slots):
        held, kept = stored.float().cpu().flatten(0, 1), buffers.slots.cpu() >= 0
        new = (torch.cat([k, v], -1).cpu() / scales).to(stored.dtype).float()
        assert torch.equal(held[buffers.slots.cpu()[kept]], new[kept])
        return plain(queries, *(held[None, slots] * scales).chunk(2, -1), True, (window - 1 if window else -1, 0))

    config = SimpleNamespace(model_config=SimpleNamespace(is_mm_prefix_lm=False))
    builder = attention.Builder(None, [], config, torch.device(device))
    _check_steps(builder, buffers, batches, forward, (cache, q, k, v), expected)


@pytest.mark.parametrize(("queries", "cache_dtype"), [(1, "auto"), (2, "fp8_e4m3")])
def test_mla_decode_and_verify(device, queries, cache_dtype, monkeypatch):
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    prefill = mla.Prefill(16, 576**-0.5, vllm_config=None, **sizes)
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            dtype=torch.bfloat16, max_model_len=WIDTH * PAGE, get_num_attention_heads=lambda _: 16,
            get_head_size=lambda: 576,
        ),
        parallel_config=SimpleNamespace(
            prefill_context_parallel_size=1, decode_context_parallel_size=1, cp_kv_cache_interleave_size=1
        ),
        compilation_config=SimpleNamespace(
            static_forward_context={"layer": SimpleNamespace(q_lora_rank=None, prefill_backend=prefill, **sizes)}
        ),
        cache_config=SimpleNamespace(block_size=PAGE, cache_dtype=cache_dtype),
        attention_config=SimpleNamespace(use_prefill_query_quantization=False),
        scheduler_config=SimpleNamespace(max_num_seqs=REQUESTS),
        speculative_config=None,
    )  # fmt: skip
    monkeypatch.setattr(mla_attention, "get_current_vllm_config", lambda: config)
    builder = mla.Builder(SimpleNamespace(block_size=PAGE, dcp_sharded=False), ["layer"], config, torch.device(device))
    builder.reorder_batch_threshold = queries  # As speculation sets it.
    impl = mla.Impl(
        16, 576, 576**-0.5, 1, None, None, cache_dtype, None, "decoder", None, q_lora_rank=None, qk_head_dim=192,
        kv_b_proj=None, **sizes,
    )  # fmt: skip
    q, layer = torch.randn(REQUESTS * queries, 16, 576, device=device).bfloat16(), _layer(device)
    cache = torch.randn(REQUESTS * WIDTH, PAGE, 576, device=device).to(q.dtype if cache_dtype == "auto" else FP8)
    held = cache.float().cpu().view(1, -1, 1, 576) * (1 if cache_dtype == "auto" else K_SCALE)
    _check_steps(
        builder,
        Buffers(len(q), queries, device),
        [([queries] * 4, [3000, 17, 2, 300]), ([queries] * 2, [2049, 64])],
        lambda metadata: impl.forward_mqa(q.split([512, 64], -1), cache, metadata, layer)[0],
        (cache, q),
        lambda queries, slots: plain(queries, held[:, slots], held[:, slots, :, :512], True),
    )
