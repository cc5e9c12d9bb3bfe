"""Unmodified SGLang, under `attn-hal run`, gives transformers' float32 greedy tokens."""

import pytest
import torch

pytest.importorskip("transformers")
from tests.engines.with_sglang.launch import generate

# SGLang's own Triton kernels, which it launches for pages above 1 and in fa3's MLA, run under the interpreter.
INTERPRETED = {"TRITON_INTERPRET": "1"}


def merging_prefixes_from(tokens):
    return {"SGL_CHUNKED_PREFIX_CACHE_THRESHOLD": str(tokens), "SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": str(tokens)}


def assert_same(answers, expected):
    assert answers.tokens == expected.tokens
    torch.testing.assert_close(answers.logprobs, expected.logprobs, atol=1e-3, rtol=0)


def assert_right_and_sensitive(run, model):
    assert_same(run.answers["usual"], model)
    assert all(answer["cached_tokens"] > 0 for answer in run.answers["usual"].details[1:])
    assert run.answers["wrong"].tokens != model.tokens


def test_smollm2(tmp_path, smollm2):
    run = generate(tmp_path, smollm2, ["usual", "wrong"])
    assert_right_and_sensitive(run, smollm2)
    assert run.calls == {"kvcache"}


def test_deepseek_through_fa3(tmp_path, deepseek):
    run = generate(tmp_path, deepseek, ["usual", "wrong"], INTERPRETED)
    assert_right_and_sensitive(run, deepseek)
    assert run.calls == {"varlen", "kvcache+qv"}


def test_deepseek_through_our_backend(tmp_path, deepseek):
    run = generate(tmp_path, deepseek, ["usual", "wrong"], attention_backend="attn_hal_mla")
    assert_right_and_sensitive(run, deepseek)
    assert run.calls == {"varlen", "kvcache+qv", "mla"}
