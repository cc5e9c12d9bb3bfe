"""Starts one engine and does one job with it. It never imports attn_hal's attention.

Usage: python -m ci.sglang_gpu.engine FOLDER, where FOLDER holds job.json and gets result.json.
"""

import fcntl
import json
import os
import random
import sys
import time
from pathlib import Path

NEW_TOKENS, TIMED_STEPS, ROUNDS = 16, 64, 3
_numbers = random.Random(0)


def text(length):
    return _numbers.choices(range(3, 4096), k=length)


def generate(engine, prompts, tokens=NEW_TOKENS, logprobs=True):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    answers = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=logprobs)
    return [answer["meta_info"] for answer in answers]


def chosen(answer):
    """The log-probabilities and the tokens."""
    return tuple(zip(*answer["output_token_logprobs"], strict=True))[:2]


def forget(engine):
    """SGLang refuses to flush its cache until the last request has left the scheduler."""
    while not engine.flush_cache().success:
        time.sleep(0.02)


def answer_unlike_batches(engine):
    """With and without a cached prefix, in one chunk and several, and in graphs and past their batch sizes."""
    prefix, long = text(300), text(2500)
    batches = [
        [prefix + text(5)],
        [prefix + text(count) for count in (1, 30, 111)],
        [text(count) for count in (1, 2, 3, 7, 16)],
        [text(_numbers.randint(1, 700)) for _ in range(13)],
        [long],
        [long + text(2), long + text(200), text(40)],
        [text(_numbers.randint(1, 60)) for _ in range(40)],
    ]
    return [pair for prompts in batches for pair in zip(prompts, generate(engine, prompts), strict=True)]


def repeatability(engine):
    """Whether a prompt's answer has the bits that it has alone, on an empty cache."""
    forget(engine)
    start = text(300)
    prompt = [*start, *chosen(generate(engine, [start])[0])[1], *text(400)]
    [cached] = generate(engine, [prompt])
    assert cached["cached_tokens"] > len(start), "the prefix should be cached, with its decoded tokens"
    forget(engine)
    [alone] = generate(engine, [prompt])
    forget(engine)
    batched = generate(engine, [text(37), text(1500), prompt, *(text(9) for _ in range(20))])[2]
    return {"in a batch": chosen(batched) == chosen(alone), "with a cached prefix": chosen(cached) == chosen(alone)}


def errors_against_float32(folder, answered):
    """Scores the engine's own tokens with transformers. Halving the softmax scale shows what a fault would give."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.cuda()

    @torch.no_grad()
    def errors(prompt, answer):
        logprobs, tokens = chosen(answer)
        ids = torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)
        scores = model(ids, logits_to_keep=len(tokens), use_cache=False).logits[0].log_softmax(-1).cpu()
        return (scores[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs()

    found = torch.cat([errors(*pair) for pair in answered])
    for layer in model.model.layers:
        layer.self_attn.scaling /= 2
    return {"mean": found.mean().item(), "largest": found.max().item(), "if wrong": errors(*answered[0]).mean().item()}


def seconds(engine, prompts, tokens):
    start = time.perf_counter()
    generate(engine, prompts, tokens, logprobs=False)
    return time.perf_counter() - start


def decode_rate(engine, prompts, steps):
    """What further tokens add, once the prompts are cached."""
    few, many = (seconds(engine, prompts, tokens) for tokens in (4, 4 + steps))
    return len(prompts) * steps / (many - few)


def serving_round(engine):
    """Prefill is one new token on an empty cache."""
    ragged = [min(12000, int(_numbers.lognormvariate(6.6, 1.1)) + 8) for _ in range(48)]
    loads = {"1×1k": [1024], "1×16k": [16384], "32×2k": [2048] * 32, "48 ragged": ragged}
    loads = {name: [text(length) for length in lengths] for name, lengths in loads.items()}

    def one_round(steps):
        rates = {}
        seconds(engine, [text(1024)], 4)  # The engine has been idle, and the first load is one short request.
        for name, prompts in loads.items():
            rates[f"Prefill {name}"] = sum(map(len, prompts)) / seconds(engine, prompts, 1)
            rates[f"Decode {name}"] = decode_rate(engine, prompts, steps)
            forget(engine)
        return rates

    return one_round


def sampling_round(engine):
    """The prompt is cached first, so that all the samples' page tables begin with its pages."""
    prompt = text(16384)
    generate(engine, [prompt], 1, logprobs=False)
    return lambda steps: {"Decode 64 of one 16k": decode_rate(engine, [prompt] * 64, 2 * steps)}


def in_turns(one_round, folder):
    """Each load's tokens per second in each round, with the other engines of the wave at rest."""
    one_round(4)
    (folder / "quiet").touch()
    while not all((job.parent / "quiet").exists() for job in folder.parent.glob("*/job.json")):
        time.sleep(0.1)
    rounds = []
    for _ in range(ROUNDS):
        with open(folder.parent / "turn", "w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            rounds.append(one_round(TIMED_STEPS))
        time.sleep(0.05)  # Lets another engine take its turn.
    return {name: [rates[name] for rates in rounds] for name in sorted(rounds[0])}


def run_sparse_layer(job, folder):
    from tests.engines.with_sglang import sparse_rig

    return {"ready at": sparse_rig.main("cuda", Path(job["options"]["model_path"]).name)}


def run_engine(job, folder):
    from sglang.srt.entrypoints.engine import Engine

    engine = Engine(**job["options"])
    result = {"ready at": time.time()}
    result["seconds to ready"] = result["ready at"] - job["started at"]
    if job["task"] in ("speed", "samples", "shared"):
        result["rates"] = in_turns((serving_round if job["task"] == "speed" else sampling_round)(engine), folder)
    else:
        answered = answer_unlike_batches(engine)
        result["seconds to answer"] = time.time() - result["ready at"]
        if job["task"] == "speculate":
            rounds = sum(answer["spec_verify_ct"] for _, answer in answered)
            result["tokens per verify"] = len(answered) * (NEW_TOKENS - 1) / rounds
        if job["task"] == "deterministic":
            result["same bits"] = repeatability(engine)
        if not job["is timed"]:
            result["errors"] = errors_against_float32(job["options"]["model_path"], answered)
    return result


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    result = (run_sparse_layer if job["task"] == "layer" else run_engine)(job, folder)
    (folder / "result.json").write_text(json.dumps(result))
    os._exit(0)  # The caller ends the engine's other processes.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
