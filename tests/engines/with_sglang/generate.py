"""Starts an SGLang engine and answers prompts once in each of some modes. It never calls `attn_hal.install()`.

Usage: attn-hal run -- python -m tests.engines.with_sglang.generate FOLDER, where FOLDER holds job.json.
"""

import json
import os
import sys
from pathlib import Path

import attn_hal
from attn_hal.dialects import flash_mla, merge, sgl_kernel
from attn_hal.engines.dropin.after_import import after_import
from attn_hal.hal.dispatch import dispatch, request_of
from attn_hal.hal.ops import Request, signature_of
from attn_hal.hal.policy import current

FOLDER = Path(sys.argv[1])
JOB = json.loads((FOLDER / "job.json").read_text())


def note(name, signature):
    """Whether K and V are contiguous decides no kernel of ours."""
    facts = vars(signature) | {"features": sorted(signature.features), "contiguous_kv": None}
    with open(FOLDER / name, "a") as file:
        print(facts, file=file, flush=True)


def note_warmed(runner, calls):
    for call in calls:
        note("warmed", request_of(call)[1])


def watched_dispatch(request):
    """Notes each kind of call, and serves it as the main process has asked: as usual, by `torch`, or wrongly."""
    if current.get().explaining:
        return dispatch(request)
    note("served", signature_of(request))
    kind, mode = "merge", (FOLDER / "mode").read_text()
    if isinstance(request, Request):
        several = request.op.name == "MLA" and request.query.shape[1] > 1
        kind = request.op.name.lower() + "+qv" * (request.qv is not None) + "+verify" * several
        kind += "+fp8" * (request.cache.element_size() == 1) + "+window" * (request.window_left >= 0)
        kind += "+unsplit" * (request.op.name == "KVCACHE" and request.num_splits == 1)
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
after_import("attn_hal.engines.sglang.warming", lambda module: setattr(module, "warm", note_warmed))
if __name__ == "__main__":
    main()
