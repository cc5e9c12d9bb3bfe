"""The models that the engine tests serve, with transformers' greedy answers for them."""

import random
from dataclasses import dataclass

import pytest
import torch

transformers = pytest.importorskip("transformers")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 12

_PREFIX = "The lighthouse keeper kept a diary for forty years, and wrote in it every night before lighting the lamp. "
_ENDINGS = ["On the first page he", "The storm of 1911", "His daughter, who read it years later, said that", "Why"]


@dataclass
class Model:
    folder: str
    prompts: list
    tokens: list
    logprobs: list


def smollm2_folder():
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def smollm2():
    folder = smollm2_folder()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = _reference(folder)
    answers = [_greedy(model, tokenizer(_PREFIX + ending).input_ids)[0] for ending in _ENDINGS]
    return Model(folder, *map(list, zip(*answers, strict=True)))


def deepseek(folder):
    # Where a token leads by this much, a near copy of the model mostly drafts it too.
    return _answered_without_ties(_save_deepseek(folder), clear_lead=0.04)


def _save_deepseek(folder, noise=0.0):
    return save_random(deepseek_config(**_TINY, q_lora_rank=64), folder, noise)


def deepseek_config(**sizes):
    """Dense layers with DeepSeek-V3's latent sizes."""
    yarn = {"type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
    return transformers.DeepseekV3Config(
        **sizes,
        num_key_value_heads=sizes["num_attention_heads"],
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        first_k_dense_replace=sizes["num_hidden_layers"],
        rope_scaling=yarn | {"original_max_position_embeddings": sizes["max_position_embeddings"] // 4},
        moe_layer_freq=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    )


def speculation(folder):
    """Engine options for drafting with a near copy of `deepseek`."""
    _save_deepseek(folder, noise=0.015)
    # Under V3's name, SGLang would take it for a multi-token prediction head.
    config = folder / "config.json"
    config.write_text(config.read_text().replace("DeepseekV3ForCausalLM", "DeepseekV2ForCausalLM"))
    return {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": str(folder),
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 4,
    }


def gemma2(folder):
    config = gemma2_config(**_TINY, num_key_value_heads=2, sliding_window=12)
    return _answered_without_ties(save_random(config, folder), clear_lead=0.004)


def bloom(folder):
    """It has ALiBi in place of positions."""
    config = transformers.BloomConfig(vocab_size=512, hidden_size=192, n_layer=2, n_head=6, initializer_range=0.12)
    return _answered_without_ties(save_random(config, folder), clear_lead=0.004)


def gemma2_config(**sizes):
    """Every other layer has a window. All cap their logits."""
    return transformers.Gemma2Config(**sizes, head_dim=64, query_pre_attn_scalar=64, hidden_act="gelu_pytorch_tanh")


# Weights this large make attention sharp, so that the tokens depend on it.
_TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.12,
}


def save_random(config, folder, noise=0.0, dtype=torch.float32):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Small embeddings, or a model with tied ones only repeats its input.
        model.get_input_embeddings().weight.mul_(0.1)
        for name, weight in model.named_parameters():
            weight.mul_(1 + noise * torch.randn_like(weight))
            if name.endswith("sinks"):  # Large enough to take a share from a hundred keys.
                weight.uniform_(2, 7)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def _answered_without_ties(folder, clear_lead):
    """Random prompts with a shared prefix, leaving out those on which rounding could pick another token."""
    model, numbers = _reference(folder), random.Random(0)
    prefix, answers = numbers.choices(range(3, 512), k=37), []
    for length in (3, 30, 11, 1):
        candidates = (_greedy(model, prefix + numbers.choices(range(3, 512), k=length)) for _ in range(100))
        answers.append(next(answer for answer, lead in candidates if lead > clear_lead))
    return Model(folder, *map(list, zip(*answers, strict=True)))


def _reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def _greedy(model, prompt):
    """The prompt, its tokens and their log-probabilities; and the smallest lead of a token over the runner-up."""
    step, cache, best = torch.tensor([prompt]), None, []
    for _ in range(NEW_TOKENS):
        result = model(step, past_key_values=cache, use_cache=True)
        best.append(result.logits[0, -1].log_softmax(-1).topk(2))
        step, cache = best[-1].indices[:1].view(1, 1), result.past_key_values
    tokens, (first, second) = [int(top.indices[0]) for top in best], torch.stack([top.values for top in best]).T
    return (prompt, tokens, first.tolist()), float((first - second).min())
