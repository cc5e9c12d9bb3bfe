"""A whole SGLang 0.5 engine on a GPU, in float16: its CUDA graphs give its eager tokens, and transformers'."""

import pytest
import torch

from tests.engines.with_sglang import models
from tests.engines.with_sglang.launch import generate

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_0_5")]
ENVIRONMENT = {"SGLANG_USE_CPU_ENGINE": "0", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1", "ATTN_HAL_LOG": "1"}
ENGINE = {
    "device": "cuda",
    "dtype": "float16",
    "cuda_graph_bs": [1, 4],  # A batch of three prompts is padded.
    "sampling_backend": "pytorch",
    "disable_shared_experts_fusion": True,  # Deciding on it fails for a model that is not quantized.
}


def replayed_and_eager(folder, model, **options):
    run = generate(folder, model, ["usual", "eager"], ENVIRONMENT, **ENGINE, **options)
    replayed, eager = run.answers["usual"], run.answers["eager"]
    assert "graph" in run.calls_by_mode["usual"] - run.calls_by_mode["eager"]
    assert replayed.tokens == eager.tokens == model.tokens
    for expected in (eager, model):
        torch.testing.assert_close(replayed.logprobs, expected.logprobs, atol=3e-2, rtol=0)
    return run


@pytest.mark.parametrize("backend", ["attn_hal_mla", "fa3"])
def test_decode(tmp_path, deepseek, backend):
    options = {"page_size": 16, "disable_overlap_schedule": False}
    run = replayed_and_eager(tmp_path, deepseek, attention_backend=backend, **options)
    assert ("mla" if backend == "attn_hal_mla" else "kvcache+qv") in run.calls_by_mode["eager"]


def test_speculation(tmp_path, deepseek):
    options = models.speculation(tmp_path / "draft")
    run = replayed_and_eager(tmp_path, deepseek, attention_backend="dcu_mla", page_size=16, **options)
    assert {"graph+draft", "graph+draft_extend"} <= run.calls_by_mode["usual"]
    assert "mla+verify" in run.calls_by_mode["eager"]
    # A wrong draft changes no token, only the number of rounds.
    rounds = {mode: [answer["spec_verify_ct"] for answer in run.answers[mode].details] for mode in run.answers}
    assert rounds["usual"] == rounds["eager"]
    assert sum(rounds["usual"]) < len(deepseek.prompts) * (models.NEW_TOKENS - 1)
