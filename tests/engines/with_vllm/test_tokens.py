"""vLLM gives transformers' float32 greedy tokens through attn_hal, with chunked prefill and a shared prefix."""

import pytest

from attn_hal.dialects import sgl_kernel
from tests.engines.with_sglang import models
from tests.engines.with_vllm.engine import engine, generate


def _answers(llm, model):
    """The first prompt goes alone, so that the others find its prefix in the cache."""
    llm.reset_prefix_cache()
    return [each for part in (model.prompts[:1], model.prompts[1:]) for each in generate(llm, part, models.NEW_TOKENS)]


@pytest.mark.parametrize("name", ["smollm2", "gemma2", "deepseek", "bloom"])
def test_tokens(name, tmp_path, monkeypatch):
    model = models.smollm2() if name == "smollm2" else getattr(models, name)(tmp_path)
    with engine(model.folder, block_size=16, max_num_batched_tokens=20, enable_prefix_caching=True) as llm:
        answers = _answers(llm, model)
        assert [list(each.outputs[0].token_ids) for each in answers] == model.tokens
        for answer, expected in zip(answers, model.logprobs, strict=True):
            found = [next(iter(step.values())).logprob for step in answer.outputs[0].logprobs]
            assert found == pytest.approx(expected, abs=2e-3)
        assert all(each.num_cached_tokens >= 16 for each in answers[1:])

        dispatch = sgl_kernel.dispatch
        monkeypatch.setattr(sgl_kernel, "dispatch", lambda call: dispatch(call._replace(softmax_scale=call.scale / 2)))
        assert [list(each.outputs[0].token_ids) for each in _answers(llm, model)] != model.tokens
