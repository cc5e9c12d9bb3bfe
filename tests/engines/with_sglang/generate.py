"""Starts an SGLang engine and answers prompts once in each of some modes. It never calls `attn_hal.install()`.

Usage: attn-hal run -- python -m tests.engines.with_sglang.generate FOLDER, where FOLDER holds job.json.
"""

import json
import os
import sys
from pathlib import Path

import attn_hal
from attn_hal.dialects import flash_mla, merge, sgl_kernel
from attn_hal.hal.dispatch import dispatch
from attn_hal.hal.ops import Request

FOLDER = Path(sys.argv[1])
JOB = json.loads((FOLDER / "job.json").read_text())


def watched_dispatch(request):
    """Notes each kind of call, and serves it as the main process has asked: as usual, by `torch`, or wrongly."""
    kind, mode = "merge", (FOLDER / "mode").read_text()
    if isinstance(request, Request):
        several = request.op.name == "MLA" and request.query.shape[1] > 1
        kind = request.op.name.lower() + "+qv" * (request.qv is not None) + "+verify" * several
        kind += "+fp8" * (request.cache.element_size() == 1) + "+window" * (request.window_left >= 0)
        if mode == "wrong":
            request = request._replace(softmax_scale=request.scale / 2)
    (FOLDER / f"called {os.getpid()} {kind}").touch()
    if mode != "torch":
        return dispatch(request)
    with attn_hal.use("torch"):
        return dispatch(request)


def main():
    import sglang

    (FOLDER / "mode").write_text("usual")
    engine = sglang.Engine(**JOB["engine"])
    answers = {}
    try:
        for mode in JOB["modes"]:
            (FOLDER / "mode").write_text(mode)
            sampling = {"temperature": 0, "max_new_tokens": JOB["new_tokens"], "ignore_eos": True}
            # The first prompt goes alone, so that the others find its prefix in the cache.
            batches = JOB["prompts"][:1], JOB["prompts"][1:]
            answers[mode] = [
                answer["meta_info"]
                for prompts in batches
                for answer in engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
            ]
            engine.flush_cache()
        (FOLDER / "answers.json").write_text(json.dumps(answers, default=str))
    finally:
        engine.shutdown()


# SGLang's workers are spawned, and run this much again.
sgl_kernel.dispatch = flash_mla.dispatch = merge.dispatch = watched_dispatch
if __name__ == "__main__":
    main()
