"""Shrinks transformers' architectures, gives them random weights, and compares `attn_hal` with eager attention.

python -m tests.models.sweep [MODEL_TYPE ...] prints a line for each, and fails if one differs. By default it takes
every model of the auto classes below. One that can't be shrunk and run under eager attention is passed over.
"""

import collections
import copy
import functools
import sys
import warnings
from unittest import mock

import torch
import transformers
from torch.testing import assert_close
from transformers.models.auto import modeling_auto

import attn_hal
from attn_hal.engines.transformers import fallback
from tests.models.tiny import CLOSE, generated_in_batches, generated_logits, padded_batch

TASKS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
_SMALL = {
    64: """hidden_size d_model n_embd embed_dim embedding_size intermediate_size moe_intermediate_size d_ff ffn_dim
        encoder_ffn_dim decoder_ffn_dim shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size dim
        shared_intermediate_size word_embed_proj_dim image_size lru_width hidden_dim dense_intermediate_size""",
    16: """head_dim d_kv v_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank global_head_dim index_head_dim
        hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim kv_channels""",
    8: "qk_rope_head_dim rotary_dim",
    6: "sliding_window attention_chunk_size local_attention window_size index_topk",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts
        num_local_experts n_routed_experts index_n_heads moe_num_experts""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth
        num_key_value_heads num_experts_per_tok moe_topk moe_k""",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id decoder_start_token_id",
    128: "vocab_size vocab_size_per_layer_input",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}
_MOST_PARAMETERS = 20_000_000


def shrunk(config):
    fields = vars(config)
    layers = next((fields[name] for name in ("num_hidden_layers", "num_layers") if name in fields), None)
    latent, grouped = fields.get("kv_lora_rank"), fields.get("num_key_value_heads") != fields.get("num_attention_heads")
    kinds = fields.get("layer_types")
    # One layer of each kind stays, and a second if they are all alike.
    kept = sorted({kinds.index(kind) for kind in kinds} | {len(kinds) - 1, 0}) if kinds else [0, 1]
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            shrunk(value)
        elif name in _SIZES and type(value) is int:
            fields[name] = _SIZES[name]
        elif isinstance(value, list) and len(value) == layers and layers > 1:
            fields[name] = [value[index] for index in kept]
    changes = {"num_hidden_layers": len(kept), "initializer_range": 0.1, "init_std": 0.1, "eos_token_id": None}
    changes |= {"num_key_value_heads": 4} if latent or not grouped else {}
    changes |= {"head_dim": 8, "qk_head_dim": 24} if latent else {}
    fields.update({name: value for name, value in changes.items() if name in fields})
    if config.model_type.startswith(("qwen2_vl_text", "qwen2_5_vl_text")):
        fields["rope_parameters"]["mrope_section"] = [2, 3, 3]
    return config


def build(kind, implementation, **changes):
    task = next(task for task, kinds in TASKS.items() if kind in kinds)
    config = shrunk(transformers.AutoConfig.for_model(kind))
    config.get_text_config().update(changes)
    load = functools.partial(getattr(transformers, task).from_config, attn_implementation=implementation)
    with torch.device("meta"):
        if load(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it stays too large")
    torch.manual_seed(0)
    return load(config, dtype=torch.float32).eval()


def _forward(side, model):
    batch = padded_batch(side, (13, 9))
    if model.config.is_encoder_decoder:
        return model(**batch, decoder_input_ids=batch["input_ids"][:, 4:9]).logits
    return model(**batch).logits[batch["attention_mask"].bool()]


def _packed(model):
    positions = torch.tensor([[*range(8), *range(5)]])
    return model(padded_batch("none", (13,))["input_ids"], position_ids=positions, use_cache=False).logits


def _image(model):
    return model(torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))).logits


def _gradients(model):
    with torch.enable_grad():
        loss = _forward("right", model).square().mean()
        return [each for each in torch.autograd.grad(loss, model.parameters(), allow_unused=True) if each is not None]


TRIALS = {
    **{side: functools.partial(_forward, side) for side in ("none", "left", "right")},
    "packed": _packed,
    "image": _image,
    **{cache: functools.partial(generated_logits, cache=cache) for cache in ("dynamic", "static")},
    "gradients": _gradients,
    "batches": generated_in_batches,  # Last, since a model that fails it is left with another implementation.
}


@torch.no_grad()
def compare(kind):
    """The trials that gave each outcome."""
    try:
        eager = build(kind, "eager")
    except Exception:
        return {}
    ours, outcomes = build(kind, "attn_hal"), collections.defaultdict(list)
    for name, trial in TRIALS.items():
        try:
            expected = trial(eager)
            assert_close(trial(eager), expected)
        except Exception:
            continue
        with mock.patch.object(fallback, "_log_once") as log:
            outcome = _outcome(functools.partial(trial, ours), expected)
        if outcome != "same" and ours._supports_sdpa:
            sdpa = build(kind, "sdpa")
            if _outcome(functools.partial(trial, sdpa), expected) != "same":
                as_sdpa = _outcome(functools.partial(trial, ours), functools.partial(trial, sdpa)) == "same"
                outcome = "as sdpa, which differs" if as_sdpa else f"sdpa fails too, {outcome}"
        reasons = sorted({call.args[0] for call in log.call_args_list}) if name != "gradients" else []
        outcomes["; ".join([outcome, *reasons])].append(name)
    return dict(outcomes)


def _outcome(run, expected):
    try:
        assert_close(run(), expected() if callable(expected) else expected, **CLOSE)
    except Exception as error:
        return f"FAILED {type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return "same"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    attn_hal.transformers.register()
    failed = False
    for kind in sys.argv[1:] or sorted({kind for kinds in TASKS.values() for kind in kinds}):
        outcomes = compare(kind)
        print(kind, outcomes or "passed over", flush=True)
        failed |= any(outcome.startswith("FAILED") for outcome in outcomes)
    sys.exit(failed)
