"""Each mode of our MLA backend, eager and in graphs, driven with SGLang 0.5's batch classes."""

from types import SimpleNamespace

import pytest
import torch

import attn_hal
from attn_hal.hal.tensors import FP8_DTYPES

DRAFTS = 4
ON_EACH_DEVICE = pytest.mark.parametrize(
    "where",
    [{"device": "cpu"}, pytest.param({"device": "cuda", "dtype": torch.bfloat16}, marks=pytest.mark.gpu)],
    ids=["cpu", "cuda"],
)
# The mode, the tokens already cached, the new ones, and how many of those SGLang leaves out of `seq_lens`.
STEPS = [
    ("DECODE", [0, 63, 64, 200], [1, 1, 1, 1], 0),
    ("TARGET_VERIFY", [1, 62, 130], [DRAFTS] * 3, DRAFTS),
    ("DRAFT_EXTEND", [7, 63, 100], [4, 2, 2], 0),
    ("DRAFT_EXTEND_V2", [7, 63], [DRAFTS] * 2, 0),
    ("EXTEND", [0, 70, 5], [9, 66, 1], 0),
    ("MIXED", [64, 9], [20, 1], 0),
]


@pytest.fixture
def make_rig(sglang_0_5):
    from tests.engines.with_sglang.mla_rig import Rig

    return Rig


@ON_EACH_DEVICE
@pytest.mark.parametrize("page", [1, 64])
def test_every_mode_is_right(make_rig, where, page):
    for description in STEPS:
        rig = make_rig(page=page, **where)
        step = rig.step(*description)
        rig.check(rig.eager(rig.backend, step), step)


@pytest.mark.parametrize("cache_dtype", FP8_DTYPES, ids=str)
@pytest.mark.parametrize("scale", [None, 0.03])
def test_fp8_caches_are_scaled_and_saturate_in_every_mode(make_rig, cache_dtype, scale):
    for description in STEPS:
        rig = make_rig(cache_dtype=cache_dtype, scale=scale)
        rig.latents[:, :, 0, 3] = 1e5 if "e4m3" in str(cache_dtype) else 1.0
        step = rig.step(*description)
        step.q[..., 3] = 0
        out = rig.eager(rig.backend, step)
        rig.check(out, step)
        written = rig.pool.get_key_buffer(0).view(torch.uint8)[step.batch.out_cache_loc]
        assert torch.equal(written, rig.stored(step.k).view(torch.uint8))
        with attn_hal.use("torch"):
            torch.testing.assert_close(out, rig.eager(rig.backend, step), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("description", STEPS[:3], ids=lambda description: description[0])
def test_sinks_window_and_cap_are_honoured(make_rig, description):
    rig = make_rig(sliding_window_size=20, logit_cap=2.0)
    step, sinks = rig.step(*description), torch.randn(16) + 3
    rig.check(rig.eager(rig.backend, step, sinks=sinks), step, sinks)


@ON_EACH_DEVICE
def test_in_deterministic_mode_a_token_has_the_same_bits_in_every_mode(make_rig, where):
    rig = make_rig(deterministic=True, context=2560, **where)
    prefill = rig.step("EXTEND", [0], [2500])
    expected = rig.eager(rig.backend, prefill)[-1]
    for mode, new, uncounted in (("DECODE", 1, 0), ("TARGET_VERIFY", DRAFTS, DRAFTS), ("EXTEND", 70, 0)):
        step = rig.step(mode, [2500 - new, 9, 300], [new] * 3, uncounted)
        step.q[:new] = prefill.q[-new:]
        assert torch.equal(rig.eager(rig.backend, step)[new - 1], expected), mode


def test_rope_parts_may_come_separately(make_rig):
    rig = make_rig()
    step = rig.step(*STEPS[2])
    (q, q_rope), (k, k_rope) = step.q.split([512, 64], -1), step.k.split([512, 64], -1)
    step.batch.attn_backend = rig.backend
    rig.backend.init_forward_metadata(step.batch)
    rig.check(rig.layer(q, k, k, step.batch, q_rope=q_rope, k_rope=k_rope), step)


def test_each_draft_step_sees_the_drafts_before_it(make_rig):
    rig = make_rig()
    steps = rig.drafts.create_decode_backend()
    decodes = [rig.step("DECODE", [5 + i, 63 + i], [1, 1], uncounted=i + 1) for i in range(2)]
    steps.init_forward_metadata(decodes[0].batch)
    for backend, step in zip(steps.attn_backends, decodes, strict=True):
        rig.check(rig.forward(backend, step), step)


def test_what_it_cannot_do_is_refused_by_name(make_rig):
    rig = make_rig()
    step = rig.step(*STEPS[0])
    with pytest.raises(attn_hal.UnsupportedError, match="topk_indices"):
        rig.eager(rig.backend, step, topk_indices=torch.zeros(4, 8))
    assert rig.pool.get_key_buffer(0)[step.batch.out_cache_loc].isnan().all()
    rig.drafts.topk = 2
    with pytest.raises(attn_hal.UnsupportedError, match="speculative_eagle_topk is 2"):
        rig.drafts.create_decode_backend()
    rig.runner.use_mla_backend = False
    with pytest.raises(attn_hal.UnsupportedError, match="MLA models only"):
        rig.drafts.create_draft_extend_backend()


def captured(rig, backend, step):
    """A function that reruns the layer on `step`'s tensors. A CPU has no graphs: there it keeps what one would."""
    if rig.device == "cpu":
        frozen = backend.forward_metadata

        def rerun():
            backend.forward_metadata = frozen
            return rig.forward(backend, step)

        return rerun
    rig.forward(backend, step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rig.forward(backend, step)
    return lambda: graph.replay() or out


def padding_step(rig, mode, size, tokens):
    """As SGLang captures: every length is 1, and every row and slot is the padding one."""
    step = rig.step(mode, [0] * size, [tokens] * size)
    for tensor, value in ((step.batch.req_pool_indices, 0), (step.batch.seq_lens, 1), (step.batch.out_cache_loc, 0)):
        tensor.fill_(value)
    step.batch.seq_lens_cpu.fill_(1)
    step.batch.extend_seq_lens.fill_(tokens)
    step.batch.spec_info = SimpleNamespace(accept_length=step.batch.extend_seq_lens)
    return step


def load(static, step):
    """Copy a batch into the front of a captured one, and pad the rest."""
    static.batch.extend_seq_lens.fill_(1)
    for name, fill in (("req_pool_indices", 0), ("seq_lens", 1), ("seq_lens_cpu", 1), ("out_cache_loc", 0)):
        getattr(static.batch, name).fill_(fill)
    for name in ("req_pool_indices", "seq_lens", "seq_lens_cpu", "out_cache_loc", "extend_seq_lens"):
        source = getattr(step.batch, name)
        getattr(static.batch, name)[: len(source)] = source
    static.q[: len(step.q)], static.k[: len(step.k)] = step.q, step.k


def assert_replay_equals_eager(rig, replayed, eager, step):
    replayed = replayed[: len(step.q)]
    rig.check(replayed, step)
    # A padded batch may be split differently, which moves the last bit.
    torch.testing.assert_close(replayed, eager, atol=2 * torch.finfo(rig.dtype).eps * float(eager.abs().max()), rtol=0)


def prepare_as_sglang_0_5(backend, batch, tokens, capturing):
    size, rest = batch.batch_size, (None, batch.forward_mode, batch.spec_info)
    if capturing:
        backend.init_forward_metadata_capture_cuda_graph(
            size, size * tokens, batch.req_pool_indices, batch.seq_lens, *rest
        )
    else:
        backend.init_forward_metadata_replay_cuda_graph(
            size, batch.req_pool_indices, batch.seq_lens, 0, *rest, batch.seq_lens_cpu
        )


def prepare_as_sglang_1(backend, batch, tokens, capturing):
    backend.init_forward_metadata_out_graph(batch, in_capture=capturing)


@ON_EACH_DEVICE
@pytest.mark.parametrize("cache", [{}, {"cache_dtype": torch.float8_e4m3fn, "scale": 0.5}], ids=["plain", "fp8"])
@pytest.mark.parametrize(
    ("prepare", "mode"),
    [
        *[(prepare_as_sglang_0_5, mode) for mode in ("DECODE", "TARGET_VERIFY", "DRAFT_EXTEND")],
        *[(prepare_as_sglang_1, mode) for mode in ("DECODE", "TARGET_VERIFY", "DRAFT_EXTEND_V2")],
    ],
)
def test_a_graph_captured_at_length_one_replays_long_sequences(make_rig, where, cache, prepare, mode):
    context, tokens = 256 if where["device"] == "cpu" else 8192, 1 if mode == "DECODE" else DRAFTS
    rig = make_rig(context=context, **where, **cache)
    backend = rig.drafts.create_draft_extend_backend() if "DRAFT" in mode else rig.backend
    backend.init_cuda_graph_state(4, 4 * tokens)
    graphs = {}
    for size in (4, 1):
        static = padding_step(rig, mode, size, tokens)
        prepare(backend, static.batch, tokens, capturing=True)
        graphs[size] = static, captured(rig, backend, static)

    for size, cached in ((4, [context - 9, 0, 63, 130]), (1, [context // 2]), (4, [70, 3, 127])):
        new = [1 + i % tokens if mode == "DRAFT_EXTEND" else tokens for i in range(len(cached))]
        step = rig.step(mode, cached, new, DRAFTS if mode == "TARGET_VERIFY" else 0)
        static, replay = graphs[size]
        load(static, step)
        prepare(backend, static.batch, tokens, capturing=False)
        assert_replay_equals_eager(rig, replay().clone(), rig.eager(backend, step), step)


@ON_EACH_DEVICE
@pytest.mark.parametrize("as_sglang_1", [False, True])
def test_draft_steps_replay(make_rig, where, as_sglang_1):
    rig = make_rig(**where)
    steps = rig.drafts.create_decode_backend()
    steps.init_cuda_graph_state(3, 3)
    static = padding_step(rig, "DECODE", 3, 1)
    if as_sglang_1:
        steps.init_forward_metadata_out_graph(static.batch, in_capture=True)
    else:
        steps.init_forward_metadata_capture_cuda_graph(static.batch)
    replays = [captured(rig, backend, static) for backend in steps.attn_backends]
    for i, (backend, replay) in enumerate(zip(steps.attn_backends, replays, strict=True)):
        step = rig.step("DECODE", [190 + i, 63 + i], [1, 1], uncounted=i + 1)
        load(static, step)
        if as_sglang_1:
            steps.init_forward_metadata_out_graph(static.batch)
        else:
            steps.init_forward_metadata_replay_cuda_graph(static.batch, 3)
        assert_replay_equals_eager(rig, replay().clone(), rig.eager(backend, step), step)


@pytest.mark.gpu
def test_nothing_waits_for_the_device(make_rig):
    rig = make_rig("cuda", torch.bfloat16, torch.float8_e4m3fn, scale=0.5)
    for description in STEPS:
        step = rig.step(*description)
        rig.eager(rig.backend, step)
        torch.cuda.set_sync_debug_mode("error")
        try:
            out = rig.eager(rig.backend, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        rig.check(out, step)


def test_the_names_of_release_0_1_0(make_rig):
    from attn_hal.sglang import mla_backend, releases

    rig = make_rig()
    release = releases.Release(rig.runner)
    assert type(rig.backend) is mla_backend.MlaBackend and not mla_backend.has_scale(rig.layer)
    assert release.speculation.speculative_num_draft_tokens == DRAFTS
    assert release.cache(rig.layer).data_ptr() == rig.pool.get_key_buffer(0).data_ptr()
