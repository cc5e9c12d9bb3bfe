"""SGLang's tokens per second on this CPU through us, beside its own `torch_native` backend. A benchmark, not a test.

Both engines stay loaded and take turns. Run it with `python ci/sglang_engines.py --speed`.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

from tests.engines.with_sglang import launch, models

BACKENDS = ("torch_native", "fa3")


def seconds_for(post, prompts, new_tokens):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    start = time.perf_counter()
    replies = post("/generate", {"input_ids": prompts, "sampling_params": sampling})
    elapsed = time.perf_counter() - start
    assert all(reply["meta_info"]["completion_tokens"] == new_tokens for reply in replies)
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    length = options.prompt_tokens + options.new_tokens
    settings = {"dtype": options.dtype, "context_length": length + 16, "max_total_tokens": 2 * options.prompts * length}
    settings["sleep_on_idle"] = True  # Or the engine that waits would keep a core busy.
    numbers, folder = random.Random(0), models.smollm2_folder()

    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {
            name: stack.enter_context(launch.serving(logs / name, folder, attention_backend=name, **settings))
            for name in BACKENDS
        }
        times = {name: [] for name in BACKENDS}
        for _ in range(options.rounds):
            prompts = [numbers.choices(range(100, 40000), k=options.prompt_tokens) for _ in range(options.prompts)]
            for name, post in servers.items():
                # The second request finds the prompts in the prefix cache, so it is the decode.
                times[name].append((seconds_for(post, prompts, 1), seconds_for(post, prompts, options.new_tokens)))
                print(name, *(f"{seconds:.2f} s" for seconds in times[name][-1]), flush=True)
        print(*{line for line in (logs / "fa3").read_text().splitlines() if " serves " in line}, sep="\n")

    print(f"\n{models.SMOLLM2}, {vars(options)}\ntokens per second, median\n{'':14}   prefill    decode   overall")
    counts = [options.prompts * count for count in (options.prompt_tokens, options.new_tokens, length)]
    rates = {}
    for name, rounds in times.items():
        medians = [statistics.median(phase) for phase in (*zip(*rounds, strict=True), map(sum, rounds))]
        rates[name] = [count / seconds for count, seconds in zip(counts, medians, strict=True)]
    rates["ratio"] = [ours / theirs for theirs, ours in zip(*rates.values(), strict=True)]
    for name, row in rates.items():
        print(f"{name:14}", *(f"{value:9.2f}" for value in row))


if __name__ == "__main__":
    main()
