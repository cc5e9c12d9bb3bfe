"""Records q, k and v from the real model's layers, for a machine that can't download it.

python -m tests.models.record_layers FILE, then set ATTN_HAL_TEST_LAYERS=FILE there.
"""

import sys

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from examples.generate import MODEL, PROMPTS

LAYERS = (0, 1, 5, 11, 17, 23, 29)
TOKENS = 300


def record_layers(model, tokenizer):
    """Tensors of (tokens, heads, head size), named like "5.q"."""
    recorded = {}

    def record(layer, q, k, v, *rest, **options):
        if layer.layer_idx in LAYERS:
            for name, states in zip("qkv", (q, k, v), strict=True):
                recorded[f"{layer.layer_idx}.{name}"] = states[0].transpose(0, 1).bfloat16().contiguous()
        return sdpa_attention_forward(layer, q, k, v, *rest, **options)

    AttentionInterface.register("recording", record)
    model.set_attn_implementation("recording")
    with torch.no_grad():
        model(tokenizer(" ".join(PROMPTS * 8), return_tensors="pt").input_ids[:, :TOKENS], logits_to_keep=1)
    return recorded


if __name__ == "__main__":
    pretrained = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), AutoTokenizer.from_pretrained(MODEL)
    save_file(record_layers(*pretrained), sys.argv[1])
