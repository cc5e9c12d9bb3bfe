"""examples/generate.py."""

import re

import pytest
import typer
from typer.testing import CliRunner

from examples.generate import Engine, eager_tokens, main
from tests.models.tiny import tiny_model


def run_example(*arguments):
    app = typer.Typer()
    app.command()(main)
    return CliRunner().invoke(app, arguments)


@pytest.mark.usefixtures("smollm")
def test_the_real_model_gives_eager_tokens():
    result = run_example("--device", "cpu", "--max-new-tokens", "12", "--check")
    assert result.exit_code == 0, result.output
    assert "Paris" in result.output
    assert re.search(r"provider: (native|torch).*\n.* tokens per second\nThe tokens equal", result.output)


@pytest.mark.parametrize("page_size", [1, 4, 16])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_sequences_that_end_early_give_their_pages_back(kind, page_size):
    model, prompts = tiny_model(kind), [[5], list(range(1, 18)), [9, 8, 7, 6]]
    stop = model.generation_config.eos_token_id = eager_tokens(model, prompts[1], 3)[-1]
    expected = [eager_tokens(model, prompt, 10) for prompt in prompts]
    engine = Engine(model, 60, page_size)
    engine.cache.fill_(float("nan"))
    assert engine.generate(prompts, 10, [stop]) == expected
    assert len({len(tokens) for tokens in expected}) > 1
    assert sorted(engine.free_pages) == list(range(60))


def test_a_model_with_other_attention_is_refused():
    with pytest.raises(ValueError, match="gemma2"):
        Engine(tiny_model("gemma2"), 4, 16)


def test_a_folder_without_a_model_gives_a_message(tmp_path):
    result = run_example("--model", str(tmp_path))
    assert result.exit_code == 1
    assert f"can't run {tmp_path}" in result.output
