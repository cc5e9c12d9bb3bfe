"""What our kernels can't express gives eager attention's result with one log line, or is refused under `strict`."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import attn_hal
from tests.models import sweep
from tests.models.tiny import CLOSE, eager_then_ours, padded_batch, tiny_model

BATCH = padded_batch("right", (13, 11))
IDS, REAL = BATCH["input_ids"], BATCH["attention_mask"].bool()
CAUSAL = torch.ones(13, 13, dtype=torch.bool).tril()
# Tokens 5 to 8 and tokens 9 to 12 each continue the first five.
BRANCHES = CAUSAL & ((torch.arange(13)[:, None] < 9) | (torch.arange(13) < 5) | (torch.arange(13) >= 9))


def under(visible, hidden):
    return lambda model: model(IDS, attention_mask=torch.where(visible, 0, hidden).expand(2, 1, 13, 13)).logits


def gradients(**inputs):
    @torch.enable_grad()
    def run(model):
        return torch.autograd.grad(model(**inputs).logits[:, :11].square().mean(), list(model.parameters()))

    return run


def in_training(model):
    torch.manual_seed(0)
    return model.train()(**BATCH).logits


def traced(model):
    model.requires_grad_(False)
    return torch.jit.trace(lambda ids: model(ids, use_cache=False).logits, IDS.flip(1), check_trace=False)(IDS)


CASES = {
    "padding of -10000": ("llama", {}, under(CAUSAL & REAL[:, None, None], -10000.0), "adds a bias"),
    "two branches": ("llama", {}, under(BRANCHES, -torch.inf), "skip keys"),
    "two branches, softcap": ("gemma2", {}, under(BRANCHES, -torch.inf), "skip keys"),
    "two branches, sinks": ("gpt_oss", {}, under(BRANCHES, -torch.inf), "skip keys"),
    "gradients": ("llama", {}, gradients(input_ids=IDS), "gradients"),
    "gradients, padded window": ("mistral", {}, gradients(**BATCH), "gradients"),
    "gradients, softcap": ("gemma2", {}, gradients(input_ids=IDS), "gradients"),
    "gradients, sinks": ("gpt_oss", {}, gradients(**BATCH), "gradients"),
    "dropout": ("gemma2", {"attention_dropout": 0.3}, in_training, "dropout"),
    "float64": ("llama", {}, lambda model: model.double()(**BATCH).logits, "float64"),
    "unknown keyword": ("llama", {}, lambda model: model(**BATCH, of_next_year=1).logits, "of_next_year"),
    "torch.jit.trace": ("llama", {}, traced, "traced"),
    "Falcon's ALiBi": ("falcon", {"alibi": True}, lambda model: model(**BATCH).logits, "computes with"),
    "BLOOM": ("bloom", {}, lambda model: model(**BATCH).logits, "computes with"),
    "a sink for each token": ("inkling2_text", {}, lambda model: model(**BATCH).logits, "position_bias"),
    "sparse attention": ("deepseek_v32", {}, lambda model: model(IDS).logits, "indices"),
    "T5's bias": ("t5", {}, lambda model: model(**BATCH, decoder_input_ids=IDS[:, :5]).logits, "position_bias"),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
@pytest.mark.parametrize(("kind", "changes", "run", "reason"), CASES.values(), ids=CASES)
def test_the_result_is_eagers_and_the_reason_is_given(kind, changes, run, reason, logged):
    eager, ours = [sweep.build(kind, name, **changes) for name in ("eager", "attn_hal")]
    with torch.no_grad():
        assert_close(run(ours), run(eager), **CLOSE)
        run(ours)
        assert sum(reason in line for line in logged()) == 1
        attn_hal.transformers.register(strict=True)
        with pytest.raises(attn_hal.UnsupportedError, match=reason):
            run(ours)


def test_dropout_is_that_of_sdpa(logged):
    model = tiny_model("llama", attention_dropout=0.3)
    model.set_attn_implementation("sdpa")
    expected = in_training(model)
    model.set_attn_implementation("attn_hal")
    assert_close(in_training(model), expected)


def test_a_forward_pass_needs_no_no_grad(logged):
    eager, ours = eager_then_ours(tiny_model("llama"), torch.enable_grad()(lambda model: model(IDS).logits))
    assert_close(ours, eager, **CLOSE)
    assert ours.requires_grad and len(logged()) == 1


@pytest.mark.parametrize(("kind", "own"), [("gpt_neo", "eager"), ("data2vec-vision", "sdpa")])
def test_a_model_with_a_table_of_its_own_loads(kind, own, logged):
    assert sweep.build(kind, "attn_hal").config._attn_implementation == own
    assert [repr(own) in line for line in logged()] == [True]
    assert [outcome.partition(";")[0] for outcome in sweep.compare(kind)] == ["same"]
    attn_hal.transformers.register(strict=True)
    with pytest.raises(attn_hal.UnsupportedError, match="own attention implementations"):
        sweep.build(kind, "attn_hal")


def test_a_selection_of_keys_that_no_mask_holds_is_refused(logged):
    with pytest.raises(attn_hal.UnsupportedError, match="indices"):
        sweep.build("llama", "attn_hal")(IDS, indices=torch.zeros(2, 13, 1))


def test_other_implementations_are_left_alone():
    model = tiny_model("llama")
    model.set_attn_implementation("flex_attention")
    with pytest.raises(ValueError, match="not supported for continuous batching"):
        model.init_continuous_batching(transformers.GenerationConfig())


def test_strict_must_be_a_bool():
    with pytest.raises(TypeError, match="strict"):
        attn_hal.transformers.register(strict="no")
