"""Unmodified SGLang, under `attn-hal run`, gives transformers' float32 greedy tokens."""

import os

import pytest
import torch

from tests.engines.with_sglang import models
from tests.engines.with_sglang.launch import Answers, generate, serving

# SGLang's own Triton kernels, which it launches for pages above 1 and in fa3's MLA, run under the interpreter.
INTERPRETED = {"TRITON_INTERPRET": "1"}
PAGED_AND_CHUNKED = {"page_size": 16, "chunked_prefill_size": 32}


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


@pytest.mark.parametrize("backend", ["attn_hal_mla", "fa3"])
def test_deterministic_deepseek_makes_one_kind_of_call_cached_or_not(tmp_path, deepseek, backend):
    options = {"attention_backend": backend, "enable_deterministic_inference": True}
    run = generate(tmp_path, deepseek, ["usual", "wrong"], INTERPRETED, **options)
    assert_right_and_sensitive(run, deepseek)
    assert run.calls == {"kvcache+qv+unsplit"}


@pytest.mark.parametrize("backend", ["dcu_mla", "fa3"])
def test_deepseek_with_pages_of_16_chunked_prefill_and_merged_prefixes(tmp_path, deepseek, release, backend):
    prefix = "SGL" if release.startswith("0.5") else "SGLANG"
    environment = INTERPRETED | {f"{prefix}_CHUNKED_PREFIX_CACHE_THRESHOLD": "1"}
    # SGLang 1 expands a prefix along with the new tokens if they fit in this, as the first prompt's do.
    environment["SGLANG_MAX_KV_CHUNK_CAPACITY"] = "48"
    run = generate(tmp_path, deepseek, ["usual"], environment, attention_backend=backend, **PAGED_AND_CHUNKED)
    assert_same(run.answers["usual"], deepseek)
    assert "merge" in run.calls


@pytest.mark.usefixtures("on_0_5")
def test_a_sliding_window_with_pages_of_16_and_chunked_prefill(tmp_path, gemma2):
    options = PAGED_AND_CHUNKED | {"disable_overlap_schedule": False}
    run = generate(tmp_path, gemma2, ["usual", "wrong"], INTERPRETED, **options)
    assert_right_and_sensitive(run, gemma2)
    assert run.calls == {"kvcache", "kvcache+window"}


@pytest.mark.usefixtures("on_0_5")
def test_two_ranks(tmp_path, smollm2):
    first, *_, last = sorted(os.sched_getaffinity(0))
    environment = {"SGLANG_CPU_OMP_THREADS_BIND": f"{first}|{last}", "OMP_NUM_THREADS": "1"}
    run = generate(tmp_path, smollm2, ["usual", "wrong"], environment, tp_size=2)
    assert_right_and_sensitive(run, smollm2)
    assert run.workers == 2


@pytest.mark.usefixtures("on_0_5")  # SGLang 1 refuses an FP8 MLA cache on a CPU.
def test_an_fp8_cache_agrees_with_the_torch_provider(tmp_path, deepseek):
    modes = ["usual", "torch", "wrong"]
    run = generate(tmp_path, deepseek, modes, attention_backend="attn_hal_mla", kv_cache_dtype="fp8_e4m3")
    assert {"mla+fp8", "kvcache+qv+fp8"} <= run.calls
    assert run.answers["usual"].tokens == run.answers["torch"].tokens != run.answers["wrong"].tokens


@pytest.mark.parametrize("backend", ["attn_hal_mla", "fa3"])
def test_speculation_gives_the_greedy_tokens(tmp_path, deepseek, release, backend):
    if release.startswith("0.5"):
        pytest.skip("SGLang 0.5 speculates only on CUDA: test_mla_backend.py drives our backend with its batch classes")
    options = models.speculation(tmp_path / "draft")
    run = generate(tmp_path, deepseek, ["usual", "wrong"], INTERPRETED, attention_backend=backend, **options)
    assert_right_and_sensitive(run, deepseek)
    # Without a sound draft every token would take a round; with a perfect one, every fourth.
    rounds = sum(answer["spec_verify_ct"] for answer in run.answers["usual"].details)
    tokens = len(deepseek.prompts) * models.NEW_TOKENS
    assert tokens / 4 < rounds < tokens * 0.6
    assert ("mla+verify" in run.calls) == (backend == "attn_hal_mla")


def test_launch_server_answers_over_http(tmp_path, smollm2, release):
    # SGLang 1 has plug-ins, so there it starts without `attn-hal run`.
    with serving(tmp_path / "log", smollm2.folder, as_plugin=not release.startswith("0.5")) as post:
        sampling = {"temperature": 0, "max_new_tokens": models.NEW_TOKENS, "ignore_eos": True}
        replies = [
            post("/generate", {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True})
            for prompt in smollm2.prompts
        ]
    assert_same(Answers.of([reply["meta_info"] for reply in replies]), smollm2)
    assert "serves flash_attn_with_kvcache" in (tmp_path / "log").read_text()
