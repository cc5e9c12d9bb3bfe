"""`attn_implementation="attn_hal"` against transformers' eager attention."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import attn_hal
from tests.models.tiny import DECODERS, eager_then_ours, padded_batch, tiny_model

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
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


@pytest.mark.parametrize("side", [None, "left"])
def test_compiled_model_matches_eager(side):
    if side is None and torch.__version__ < "2.9":
        pytest.skip("this torch can't trace the constructor of transformers' cache")
    batch = padded_batch(side) if side else {"input_ids": padded_batch("none")["input_ids"]}

    def last_logits(model):
        if model.config._attn_implementation != "eager":
            model = torch.compile(model, backend="eager", fullgraph=side is None)
        return model(**batch).logits[:, -1]

    assert_close(*eager_then_ours(tiny_model("llama"), last_logits), **CLOSE)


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


@pytest.mark.parametrize("keyword", ["position_bias", "cu_seq_lens_q", "a_keyword_of_next_year"])
def test_keywords_that_would_be_dropped_are_refused(keyword):
    model = tiny_model("llama")
    model.set_attn_implementation("attn_hal")
    with torch.no_grad(), pytest.raises(attn_hal.UnsupportedError, match=keyword):
        model(**padded_batch("left"), **{keyword: torch.ones(1)})


def test_dropout_and_attention_weights_are_refused():
    model = tiny_model("llama", attention_dropout=0.1)
    model.set_attn_implementation("attn_hal")
    with torch.no_grad():
        with pytest.raises(attn_hal.UnsupportedError, match="output_attentions"):
            model(**padded_batch("left"), output_attentions=True)
        with pytest.raises(attn_hal.UnsupportedError, match="dropout"):
            model.train()(**padded_batch("left"))
