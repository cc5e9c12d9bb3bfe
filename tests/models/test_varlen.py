"""Padding-free batches and continuous batching."""

from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import attn_hal
from attn_hal.engines.transformers import varlen
from tests.models import sweep
from tests.models.tiny import CLOSE, eager_then_ours, generated_in_batches, padded_batch, tiny_model

TEXTS = padded_batch("none", (20,))["input_ids"][0].split([9, 1, 10])
FLATTENED = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
    [{"input_ids": text.tolist()} for text in TEXTS]
)
del FLATTENED["labels"]


@pytest.fixture
def called():
    """Gives the names of our functions that have been called on sequences laid end to end."""
    spies = {name: mock.Mock(wraps=each) for name, each in vars(varlen).items() if name.startswith("flash_attn")}
    with mock.patch.multiple(varlen, **spies):
        yield lambda: {name for name, spy in spies.items() if spy.called}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "bert"])
def test_a_flattened_batch_equals_each_text_alone(kind, use_cache, gradients, called):
    attn_hal.transformers.register(strict=not gradients)
    model = tiny_model(kind, transformers.AutoModel)
    alone = torch.cat([model(text[None]).last_hidden_state for text in TEXTS], 1)
    model.set_attn_implementation("attn_hal")
    with torch.set_grad_enabled(gradients):
        assert_close(model(**FLATTENED, use_cache=use_cache).last_hidden_state, alone, **CLOSE)
    assert called() == (set() if gradients else {"flash_attn_varlen_func"})


@pytest.mark.parametrize("use_cache", [False, True])
def test_chunks_begin_again_with_each_text(use_cache):
    def run(model):
        if model.config._attn_implementation == "eager":
            return torch.cat([model(text[None]).logits for text in TEXTS], 1)
        return model(**FLATTENED, use_cache=use_cache).logits

    assert_close(*eager_then_ours(tiny_model("llama4_text"), run), **CLOSE)


def test_the_offsets_of_a_text_leave_an_image_whole():
    offsets = {name: value for name, value in FLATTENED.items() if name.startswith(("cu_seq", "max_length"))}
    image = torch.randn(1, 3, 64, 64)
    assert_close(*eager_then_ours(sweep.build("vit", "eager"), lambda m: m(image, **offsets).logits), **CLOSE)


def test_malformed_offsets_are_named():
    model = tiny_model("llama")
    model.set_attn_implementation("attn_hal")
    with torch.no_grad(), pytest.raises(TypeError, match="cu_seq_lens_q"):
        model(**FLATTENED | {"cu_seq_lens_q": torch.ones(2)})


@pytest.mark.parametrize(
    ("kind", "changes", "paged"),
    [
        ("llama", {}, True),
        ("llama", {"max_blocks_per_request": 0}, False),
        ("llama", {"max_blocks_per_request": 5}, True),  # The longest request outgrows its table.
        ("mistral", {}, False),
        ("gpt_oss", {}, False),
        ("deepseek_v3", {}, False),
    ],
)
def test_continuous_batching_matches_eager(kind, changes, paged, called):
    assert_close(*eager_then_ours(tiny_model(kind), lambda m: generated_in_batches(m, **changes)), **CLOSE)
    assert called() == {"flash_attn_varlen_func", *["flash_attn_with_kvcache"] * paged}


@pytest.mark.parametrize("kind", ["diffllama", "jetmoe", "doge"])
def test_continuous_batching_of_models_that_rework_their_cache_or_mask(kind, logged):
    model = sweep.build(kind, "eager")
    assert_close(*eager_then_ours(model, generated_in_batches), **CLOSE)
    assert model.config._attn_implementation == "attn_hal"
    assert ["dense mask" in line for line in logged()] == [True] * (kind == "doge")


def test_continuous_batching_of_padded_steps_matches_eager(called):
    """It pads each step to a few sizes for graphs and for the compiler, which is left out here."""
    options = {"decode_compile_config": transformers.CompileConfig(), "q_padding_interval_size": 8}
    with mock.patch("torch.compile", lambda function, **_: function):
        assert_close(*eager_then_ours(tiny_model("llama"), lambda m: generated_in_batches(m, **options)), **CLOSE)
    assert "flash_attn_with_kvcache" in called()
