"""A model compiles whole, and exports, and the graph follows other masks than the one that it was traced with."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import attn_hal
from tests.models.tiny import CLOSE, eager_then_ours, padded_batch, tiny_model

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch can't trace transformers' models")
BATCHES = [padded_batch(side, (13, 9)) for side in ("none", "left", "right")]
PACKED = [
    {"input_ids": BATCHES[0]["input_ids"], "position_ids": torch.arange(13)[None] % length} for length in (13, 7, 3)
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model, inputs):
    return torch.compile(model, backend="eager", fullgraph=True)


def exported(model, inputs):
    return torch.export.export(model, (), inputs).module()


def assert_traces(trace, kind, batches, **options):
    def run(model):
        if model.config._attn_implementation != "eager":
            model = trace(model, batches[0] | options)
        states = [model(**batch, **options).last_hidden_state for batch in batches]
        return [each[batch["input_ids"] != 0] for each, batch in zip(states, batches, strict=True)]

    assert_close(*eager_then_ours(tiny_model(kind, transformers.AutoModel, num_hidden_layers=1), run), **CLOSE)


@pytest.mark.parametrize("use_cache", [False, True])
def test_no_mask(use_cache):
    assert_traces(compiled, "llama", [{"input_ids": BATCHES[0]["input_ids"]}], use_cache=use_cache)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss", "bert"])
def test_padding(kind):
    assert_traces(compiled, kind, BATCHES)


@pytest.mark.parametrize("trace", [compiled, exported])
@pytest.mark.parametrize("batches", [BATCHES, PACKED], ids=["padded", "packed"])
def test_a_window_without_a_cache(trace, batches):
    assert_traces(trace, "mistral", batches, use_cache=False)


def test_dynamic_shapes():
    def trace(model, inputs):
        return torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)

    assert_traces(trace, "mistral", [*BATCHES, padded_batch("left", (20, 7, 9))], use_cache=False)


def test_the_fallback_compiles_and_logs_once(logged):
    with torch.enable_grad():
        eager, ours = tiny_model("llama"), tiny_model("llama")
        ours.set_attn_implementation("attn_hal")
        assert_close(compiled(ours, None)(**BATCHES[2]).logits, eager(**BATCHES[2]).logits, **CLOSE)
    assert len(logged()) == 1


def test_registering_leaves_sdpa_compiling_whole():
    attn_hal.transformers.register()
    model = tiny_model("mistral", num_hidden_layers=1)
    model.set_attn_implementation("sdpa")
    assert_close(compiled(model, None)(**BATCHES[1]).logits, model(**BATCHES[1]).logits)
