"""`attn_implementation="attn_hal"` against transformers' eager attention, with nothing left to SDPA."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import attn_hal
from tests.models import sweep
from tests.models.tiny import (
    CLOSE,
    COMMON,
    DECODERS,
    eager_then_ours,
    generated_logits,
    padded_batch,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_matches_eager(kind, side, cache):
    # With right padding, a window may hold no key at all, where eager attention averages over the masked ones.
    batch = padded_batch(side, (14, 15, 13) if side == "right" else (13, 6, 1))
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    eager, ours = eager_then_ours(
        tiny_model(kind), lambda m: m.generate(**batch, cache_implementation=cache, **options)
    )
    assert_close(ours.logits, eager.logits, **CLOSE)
    assert torch.equal(ours.sequences, eager.sequences)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", DECODERS)
def test_prefill_in_two_parts_matches_eager(kind, side):
    ids, mask = padded_batch(side).values()

    def in_two_parts(model):
        first = model(ids[:, :7], attention_mask=mask[:, :7], use_cache=True)
        second = model(ids[:, 7:], attention_mask=mask, past_key_values=first.past_key_values)
        return torch.cat([first.logits, second.logits], 1)[mask.bool()]

    assert_close(*eager_then_ours(tiny_model(kind), in_two_parts), **CLOSE)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("positions", [range(13), [*range(7), *range(6)]], ids=["one", "packed"])
def test_no_mask_matches_eager(kind, positions):
    inputs = {"input_ids": padded_batch("none")["input_ids"], "position_ids": torch.tensor([list(positions)])}
    assert_close(*eager_then_ours(tiny_model(kind), lambda m: m(**inputs, use_cache=False).logits), **CLOSE)


@pytest.mark.parametrize(("kind", "changes"), [("bert", {}), ("modernbert", {"local_attention": 4})])
@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_encoders_match_eager(kind, changes, side):
    model, batch = tiny_model(kind, transformers.AutoModel, **changes), padded_batch(side)
    real = batch["attention_mask"].bool()
    assert_close(*eager_then_ours(model, lambda m: m(**batch).last_hidden_state[real]), **CLOSE)


def test_cross_attention_matches_eager():
    sizes = {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    model, batch = tiny_model("bart", transformers.AutoModel, init_std=0.2, **sizes), padded_batch("right")
    batch["decoder_input_ids"] = batch["input_ids"][:, :5]
    assert_close(*eager_then_ours(model, lambda m: m(**batch).last_hidden_state), **CLOSE)


def test_beam_search_matches_eager():
    batch = padded_batch("left")
    assert_close(*eager_then_ours(tiny_model("mistral"), lambda m: m.generate(**batch, num_beams=3, max_new_tokens=5)))


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt2", "mbart", "opt", "qwen2_vl", "roberta", "vit"])
def test_a_sample_of_the_sweep(kind):
    attn_hal.transformers.register()
    assert list(sweep.compare(kind)) == ["same"]


@pytest.mark.parametrize("masked", [False, True])
def test_cross_attention_that_does_not_say_is_not_causal(masked):
    model = tiny_model("mllama", text_config=COMMON | {"cross_attention_layers": [1], "bos_token_id": 1})
    model.model.layers[1].cross_attn_attn_gate.data.fill_(1)  # It starts shut.
    inputs = {"input_ids": padded_batch("none")["input_ids"], "cross_attention_states": torch.randn(3, 20, 64)}
    if masked:
        inputs["cross_attention_mask"] = torch.where(torch.arange(20) < 15, 0, -torch.inf).expand(3, 1, 13, 20)
    assert_close(*eager_then_ours(model, lambda m: m(**inputs).logits), **CLOSE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_shared_kv_layers_slice_the_mask(cache):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5}
    sizes = {"global_head_dim": 16, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}
    model = tiny_model("gemma4_text", num_kv_shared_layers=2, initializer_range=0.05, **layers, **sizes)
    assert_close(*eager_then_ours(model, lambda m: generated_logits(m, cache)), **CLOSE)


def test_image_tokens_that_see_each_other():
    model, batch = sweep.build("gemma3", "eager"), padded_batch("left", (13, 11))
    images = (torch.arange(13) % 7 > 2).long().expand(2, -1)
    real = batch["attention_mask"].bool()
    eager, ours = eager_then_ours(model, lambda m: m(**batch, token_type_ids=images).logits[real])
    assert_close(ours, eager, **CLOSE)
    assert not torch.allclose(eager, eager_then_ours(model, lambda m: m(**batch).logits[real])[0], **CLOSE)


def test_autocast_is_close_to_eager():
    batch = padded_batch("left")
    with torch.autocast("cpu", torch.bfloat16):
        eager, ours = eager_then_ours(tiny_model("llama"), lambda m: m(**batch, use_cache=False).logits[:, -1].float())
    assert (ours - eager).norm() < 0.05 * eager.norm()


def test_smollm_greedy_tokens_equal_eager(smollm):
    model, tokenizer = smollm
    batch = tokenizer(["The capital of France is", "Once upon a time, in a land far away, there"], padding=True)
    batch = batch.convert_to_tensors("pt")
    assert_close(*eager_then_ours(model, lambda m: m.generate(**batch, max_new_tokens=12, do_sample=False)))
