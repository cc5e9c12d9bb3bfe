"""Tokens per CPU second of SmolLM2 in bfloat16 on one thread, with vLLM's own attention and with ours in turn."""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time

from tests.engines.with_vllm.engine import VARIABLES, engine, generate

PROMPTS, LENGTH, NEW_TOKENS, ROUNDS = 8, 1000, 32, 7
_MARK = "rates "


def measure(folder):
    """One round for each line of input."""
    numbers, options = random.Random(0), {"dtype": "bfloat16", "max_model_len": 2048, "kv_cache_memory_bytes": 1 << 30}
    with engine(folder, enable_prefix_caching=True, **options) as llm:

        def rate(prompts, new_tokens, counted):
            start = time.process_time()
            generate(llm, prompts, new_tokens)
            return PROMPTS * counted / (time.process_time() - start)

        generate(llm, [[1] * 100], 4)
        for _ in sys.stdin:
            prompts = [numbers.choices(range(3, 40000), k=LENGTH) for _ in range(PROMPTS)]
            prefill = rate(prompts, 1, LENGTH)
            # Whole blocks are cached by now, so only the last token of these is new.
            decode = rate([prompt[: LENGTH // 128 * 128 + 1] for prompt in prompts], NEW_TOKENS, NEW_TOKENS)
            print(f"\n{_MARK}{json.dumps([prefill, decode])}", flush=True)


def main():
    from tests.engines.with_sglang.models import smollm2_folder

    command, rates, workers = [sys.executable, "-m", __spec__.name, smollm2_folder()], {}, {}
    with contextlib.ExitStack() as stack:
        for name, plug_ins in {"vLLM": "", "attn_hal": "attn_hal"}.items():
            variables = os.environ | VARIABLES | {"VLLM_PLUGINS": plug_ins, "OMP_NUM_THREADS": "1"}
            worker = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            rates[name], workers[name] = [], stack.enter_context(worker)
        for name, worker in [*workers.items()] * ROUNDS:
            print(file=worker.stdin, flush=True)
            line = next(line for line in worker.stdout if line.startswith(_MARK))
            rates[name].append(json.loads(line.removeprefix(_MARK)))
        for worker in workers.values():
            worker.communicate()
    for name, rounds in rates.items():
        for phase, each in zip(("prefill", "decode"), zip(*rounds, strict=True), strict=True):
            print(f"{name}, {phase}: {statistics.median(each):,.0f} tokens/s ({min(each):,.0f} to {max(each):,.0f})")


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
