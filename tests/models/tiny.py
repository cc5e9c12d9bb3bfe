"""Small models with random weights, large enough that attention decides their output."""

from unittest import mock

import torch
import transformers

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
VOCABULARY = 97
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "first_k_dense_replace": 2,
    },
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 64},
}


def tiny_model(kind, loader=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | DECODERS.get(kind, {}) | changes)
    return loader.from_config(config, attn_implementation="eager").eval()


def padded_batch(side, lengths=(13, 6, 1)):
    ids = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = {"right": mask, "left": mask.flip(1), "none": torch.ones_like(mask)}[side].long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def eager_then_ours(model, run):
    results = []
    for implementation in ("eager", "attn_hal"):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        with torch.no_grad():
            results.append(run(model))
    return results


def generated_logits(model, cache):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
    return model.generate(**padded_batch("left", (13, 9)), cache_implementation=cache, **options).logits


def generated_in_batches(model, **changes):
    """Each prompt's tokens and their log probabilities. Prefill is in parts, and the last prompt shares a prefix."""
    ids = padded_batch("none", (30,))["input_ids"][0].tolist()
    prompts = [ids[:19], ids[20:21], ids[22:], ids[:14]]
    greedy = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    options = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 16, "return_logprobs": True} | changes
    # It collects garbage several times, which takes longer than these models do.
    with mock.patch("gc.collect"):
        results = model.generate_batch(
            prompts, greedy, transformers.ContinuousBatchingConfig(**options), progress_bar=False
        ).values()
    assert [(each.error, len(each.generated_tokens)) for each in results] == [(None, 6)] * len(prompts)
    return [(each.generated_tokens, each.logprobs) for each in results]
