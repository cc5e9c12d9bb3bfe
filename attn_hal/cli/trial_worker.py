"""The process in which the Hopper kernels are compared with the portable one, on a Triton later than any known."""

import sys
from dataclasses import replace
from typing import Any

import torch

from attn_hal.conformance import Logits, Topk, cases, compare
from attn_hal.conformance.judge import LSE_ERROR
from attn_hal.fallbacks.triton import indexer
from attn_hal.fallbacks.triton.gather import attention_planner
from attn_hal.fallbacks.triton.parallel import side_by_side
from attn_hal.fallbacks.triton.target import Target, portable_target
from attn_hal.hal.dispatch import request_of
from attn_hal.hal.policy import use

# Of a row's norm. Two sound kernels differ by a few roundings to bfloat16, of 0.4% each.
_OUT_ERROR = 0.02
_GQA = replace(cases.DECODE, heads=32, kv_heads=8, dim=128, k_lens=(3000, 1, 700))
_EXTEND = replace(_GQA, q_lens=(700, 1, 300), k_lens=(2900, 1, 300))
# Between them these launch every Hopper kernel, with TMA and without.
SPECS: dict[str, cases.Spec] = {
    "short decode": replace(_GQA, q_lens=(1,), k_lens=(900,)),
    "decode": _GQA,
    "decode on an FP8 cache": replace(_GQA, cache_dtype=torch.float8_e4m3fn, descales="kv"),
    "verify": replace(_GQA, q_lens=(20, 1, 7)),
    "short prefill": replace(_GQA, q_lens=(200, 1, 90), k_lens=(200, 1, 90)),
    "extend": _EXTEND,
    "extend on pages of 1": replace(_EXTEND, page_size=1),
    # Sharp scores make the softmax's warps part ways, which a barrier added by the compiler would break.
    "sharp extend": replace(_EXTEND, scale=0.7),
    "sharp MLA decode": replace(cases.LATENT, heads=128, k_lens=(9000, 1, 30_000), scale=0.3),
    "MLA decode": replace(cases.LATENT, heads=128, k_lens=(700, 1, 150)),
    "MLA decode in FP8": replace(cases.LATENT, heads=128, k_lens=(700, 1, 150), dtype=torch.float8_e4m3fn),
    "sparse decode": replace(cases.SPARSE_DECODE, heads=64),
    "short V4 decode": replace(cases.V4_DECODE, extra_topk=300),
    "V4 decode": replace(cases.V4_DECODE, extra_topk=900),
}
# These are small enough for the oracle to judge.
INDEXER_SPECS = Logits(), cases.PAGED_LOGITS, Topk(lengths=(40000, 9000, 5), k=512, scores="close")


def verify_indexer(hopper: Target) -> None:
    assert hopper.device is not None
    for spec in INDEXER_SPECS:
        call = spec.build(hopper.device)
        with use(batch_invariant=False):
            request, signature = request_of(call.callable, **call.arguments)
        compare(call, indexer.planner(signature, hopper).plan(request)(request))


def disagreement(portable: Target) -> str | None:
    assert portable.device is not None
    with use(batch_invariant=False):
        calls = {name: spec.build(portable.device) for name, spec in SPECS.items()}
        asked: dict[str, Any] = {name: request_of(call.callable, **call.arguments) for name, call in calls.items()}
    targets = portable, replace(portable, gluon=True)

    def plan(job: tuple[str, Target]) -> Any:
        request, signature = asked[job[0]]
        return attention_planner(signature, job[1]).plan(request)

    side_by_side(plan, [(name, target) for name in asked for target in targets])
    for name, (request, _) in asked.items():
        (expected, expected_lse), (out, lse) = (plan((name, target))(request) for target in targets)
        error, size = (out.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1)
        if not ((error <= _OUT_ERROR * size).all() and torch.allclose(lse, expected_lse, rtol=0, atol=LSE_ERROR)):
            return f"{name} differs from the portable kernel's"
    return None


if __name__ == "__main__":
    try:
        chip = portable_target(torch.device(sys.argv[1]))
        verify_indexer(replace(chip, gluon=True))
        verdict = disagreement(chip)
    except Exception as error:
        verdict = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
    if verdict:
        print(verdict)
        sys.exit(1)
