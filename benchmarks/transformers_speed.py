"""Times a transformers model under `sdpa` and under `attn_hal`: continuous batching, and forward passes with masks.

python benchmarks/transformers_speed.py [--dtype bfloat16] [--only batches|masks]

It runs on one CPU thread and counts the process's CPU time, so that other work on the machine matters less.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import attn_hal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMPLEMENTATIONS = ("sdpa", "attn_hal")


def report(name: str, model: Any, run: Callable[..., Any], *arguments: Any, repeats: int) -> None:
    """The best of `repeats` turns each, and the time inside attention in that turn."""
    best = dict.fromkeys(IMPLEMENTATIONS, (float("inf"), 0.0))
    for implementation in IMPLEMENTATIONS * repeats:
        model.set_attn_implementation(implementation)
        attend, inside = transformers.AttentionInterface()[implementation], []

        def timed(*args: Any, attend: Any = attend, inside: list[float] = inside, **kwargs: Any) -> Any:
            start = time.process_time()
            result = attend(*args, **kwargs)
            inside.append(time.process_time() - start)
            return result

        transformers.AttentionInterface.register(implementation, timed)
        start = time.process_time()
        run(*arguments)
        best[implementation] = min(best[implementation], (time.process_time() - start, sum(inside)))
        transformers.AttentionInterface.register(implementation, attend)
    times = ", ".join(f"{each} {total:.3f} s ({inside:.3f} in attention)" for each, (total, inside) in best.items())
    print(f"{name}: {times}, {best['sdpa'][0] / best['attn_hal'][0]:.2f}x", flush=True)


def batches(dtype: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    prompts = torch.randint(model.config.vocab_size, (8, 1000)).tolist()
    greedy = transformers.GenerationConfig(max_new_tokens=32, do_sample=False, eos_token_id=-1)
    config = transformers.ContinuousBatchingConfig(num_blocks=64)

    def run() -> None:
        results = model.generate_batch(prompts, greedy, config, progress_bar=False)
        assert [len(each.generated_tokens) for each in results.values()] == [32] * 8

    report("generate_batch, 8 prompts of 1,000 tokens and 32 new ones", model, run, repeats=1)


def masks(dtype: str) -> None:
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    rows = [(128, 2000, None), (128, 20000, None), (128, 20000, 100), (None, 8000, None), (None, 8000, 0)]
    for window, length, padding in rows:
        config = transformers.MistralConfig(vocab_size=64, num_hidden_layers=1, sliding_window=window, **sizes)
        model = transformers.AutoModel.from_config(config, dtype=dtype).eval()
        mask = None if padding is None else (torch.arange(length)[None] >= padding).long()
        name = f"window {window}, {length} tokens, " + ("no mask" if mask is None else f"{padding} of them padding")
        report(name, model, model, torch.randint(64, (1, length)), mask, repeats=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--only", choices=["batches", "masks"])
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    attn_hal.transformers.register(strict=True)
    for part in (batches, masks):
        if options.only in (None, part.__name__):
            part(options.dtype)
