"""One layer on vLLM's real metadata and cache layout, for what no small model reaches."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from attn_hal.engines.vllm import attention, register
from tests.dialects.plain import assert_same, offsets, plain, plain_varlen, randn

TABLE = torch.tensor([[3, 1], [2, 0]], dtype=torch.int32)


def _impl(**options):
    defaults = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"}
    return attention.Impl(4, 32, 32**-0.5, 2, **defaults | options)


def _metadata(q_lens, k_lens, **others):
    slots = [
        int(TABLE[row, at // 16]) * 16 + at % 16
        for row, end in enumerate(k_lens)
        for at in range(end - q_lens[row], end)
    ]
    step = CommonAttentionMetadata(
        query_start_loc=offsets(q_lens), query_start_loc_cpu=offsets(q_lens), num_reqs=2,
        seq_lens=offsets(k_lens).diff(), num_actual_tokens=sum(q_lens), max_query_len=max(q_lens),
        max_seq_len=max(k_lens), block_table_tensor=TABLE, slot_mapping=torch.tensor(slots),
        **others,
    )  # fmt: skip
    config = SimpleNamespace(
        model_config=SimpleNamespace(is_mm_prefix_lm=True), scheduler_config=SimpleNamespace(max_num_batched_tokens=64)
    )
    return attention.Builder(None, [], config, torch.device("cpu")).build(0, step)


def _layer(**others):
    return SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(2.0), **others)


def _step(impl, layer, q, k, v, cache, metadata):
    impl.do_kv_cache_update(layer, k, v, cache, metadata.slot_mapping)
    return impl.forward(layer, q, k, v, cache, metadata, torch.zeros_like(q))


@pytest.fixture
def qkv():
    """Sequences of 20 and 7 tokens, and three rows of padding."""
    return [each.detach() for each in randn((30, 4, 32), (30, 2, 32), (30, 2, 32))]


@pytest.mark.parametrize(("name", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
@pytest.mark.parametrize("heads_first", [False, True])
def test_fp8_caches(qkv, name, dtype, heads_first):
    cache = torch.full((4, 2, 16, 64) if heads_first else (4, 16, 2, 64), 255, dtype=torch.uint8)
    cache = cache if heads_first else cache.transpose(1, 2)
    out = _step(_impl(kv_cache_dtype=name), _layer(), *qkv, cache, _metadata([20, 7], [20, 7]))
    q, k, v = (each[:27] for each in qkv)
    stored = (k / 0.5).to(dtype).float() * 0.5, (v / 2).to(dtype).float() * 2
    assert_same(out[:27], plain_varlen(q, *stored, [20, 7], [20, 7], causal=True)[0])


def test_sinks(qkv):
    sinks = torch.tensor([0.0, 1.0, 2.0, 3.0])
    out = _step(_impl(sinks=sinks), _layer(), *qkv, torch.empty(4, 2, 16, 64), _metadata([20, 7], [20, 7]))
    without, lse = plain_varlen(*(each[:27] for each in qkv), [20, 7], [20, 7], causal=True)
    assert_same(out[:27], without * (lse.T - sinks).sigmoid()[..., None])


@pytest.mark.parametrize(("clamps", "first"), [(False, 4), (True, 8)])
def test_an_image_is_seen_both_ways(qkv, clamps, first):
    metadata = _metadata([20, 7], [20, 7], mm_req_doc_ranges={0: [(0, 1), (4, 15)]})
    layer = _layer(mm_prefix_clamp_sliding_window=clamps)
    out = _step(_impl(sliding_window=3), layer, *qkv, torch.empty(4, 2, 16, 64), metadata)
    q, k, v = (each[None] for each in qkv)
    assert_same(out[10], plain(q[:, 10:11], k[:, first:16], v[:, first:16])[0][0, 0])
    assert_same(out[20:27], plain(q[:, 20:27], k[:, 20:27], v[:, 20:27], True, (2, 0))[0][0])


def test_an_encoder_has_a_window_on_both_sides(qkv):
    impl = _impl(attn_type="encoder_only", sliding_window=4)
    out = _step(impl, _layer(), *qkv, torch.empty(0), _metadata([20, 7], [20, 7], causal=False))
    assert_same(out[:27], plain_varlen(*(each[:27] for each in qkv), [20, 7], [20, 7], window_size=(3, 3))[0])


def test_batch_invariance(qkv, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    impl, cache = _impl(), torch.empty(4, 2, 16, 64)
    prefilled = _step(impl, _layer(), *qkv, cache, _metadata([20, 7], [20, 7]))
    decoded = _step(impl, _layer(), *(each[[17, 26]] for each in qkv), cache, _metadata([1, 1], [18, 7]))
    assert torch.equal(decoded, prefilled[[17, 26]])


def test_what_it_lacks_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="int8_per_token_head"):
        _impl(kv_cache_dtype="int8_per_token_head")
    for name in ("causal", "rswa_prefix_lens"):
        with pytest.raises(NotImplementedError, match=name):
            _metadata([1, 1], [1, 1], **{name: torch.ones(2)})


def test_a_worker_can_unpickle_the_choice_and_nothing_else_is_overridden():
    register()
    code = """if True:
        import pickle, sys
        chosen = pickle.load(sys.stdin.buffer)
        assert chosen.get_path().startswith("attn_hal.") and type(chosen).CPU_ATTN.get_path().startswith("vllm.")
    """
    variables = {name: value for name, value in os.environ.items() if name != "VLLM_PLUGINS"}
    subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(AttentionBackendEnum.ATTN_HAL), env=variables, check=True
    )
