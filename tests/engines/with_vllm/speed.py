"""Tokens per CPU second of SmolLM2 in bfloat16 on one thread, with vLLM's own attention and with ours in turn."""

import json
import os
import random
import statistics
import subprocess
import sys
import time

from tests.engines.with_vllm.engine import VARIABLES, engine, generate

PROMPTS, LENGTH, NEW_TOKENS, ROUNDS = 8, 1000, 32, 2


def measure(folder):
    numbers, rates = random.Random(0), []
    options = {"dtype": "bfloat16", "max_model_len": 2048, "kv_cache_memory_bytes": 1 << 30}
    with engine(folder, enable_prefix_caching=True, **options) as llm:
        generate(llm, [[1] * 100], 4)
        prompts = [numbers.choices(range(3, 40000), k=LENGTH) for _ in range(PROMPTS)]
        for new_tokens, counted in ((1, LENGTH), (NEW_TOKENS, NEW_TOKENS)):
            if new_tokens > 1:  # Whole blocks are cached by now, so only the last token of these is new.
                prompts = [prompt[: LENGTH // 128 * 128 + 1] for prompt in prompts]
            start = time.process_time()
            generate(llm, prompts, new_tokens)
            rates.append(PROMPTS * counted / (time.process_time() - start))
    print("\n" + json.dumps(rates), flush=True)


def main():
    from tests.engines.with_sglang.models import smollm2_folder

    command, rates = [sys.executable, "-m", __spec__.name, smollm2_folder()], {"vLLM": [], "attn_hal": []}
    for name in [*rates] * ROUNDS:
        variables = os.environ | VARIABLES | {"VLLM_PLUGINS": "attn_hal" * (name == "attn_hal"), "OMP_NUM_THREADS": "1"}
        lines = subprocess.check_output(command, env=variables, text=True).splitlines()
        rates[name].append(json.loads(next(line for line in reversed(lines) if line.startswith("["))))
        print(name, rates[name][-1], flush=True)
    for name, runs in rates.items():
        prefill, decode = map(statistics.mean, zip(*runs, strict=True))
        print(f"{name}: {prefill:.0f} tokens/s in prefill, {decode:.1f} in decode")


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
