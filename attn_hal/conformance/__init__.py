"""Checks a provider against a float64 oracle, on inputs built to expose the faults that attention kernels have."""

from dataclasses import replace
from typing import Literal, NamedTuple

import torch

from attn_hal.conformance.attention import Attention
from attn_hal.conformance.call import Call
from attn_hal.conformance.cases import CASES, Case
from attn_hal.conformance.indexer import Logits, Topk
from attn_hal.conformance.judge import WrongAnswer, compare, verify
from attn_hal.conformance.merge import Merge
from attn_hal.conformance.sparse import Sparse
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.policy import current, use

__all__ = [
    "CASES",
    "Attention",
    "Call",
    "Case",
    "Logits",
    "Merge",
    "Outcome",
    "Sparse",
    "Topk",
    "WrongAnswer",
    "compare",
    "run_case",
    "verify",
]


class Outcome(NamedTuple):
    status: Literal["pass", "refused", "WRONG"]
    detail: str = ""


def run_case(case: Case, provider: str, device: torch.device | str = "cpu") -> Outcome:
    """Put one case to one provider. An exception other than a refusal counts as WRONG."""
    spec = case.spec
    if isinstance(spec, Attention) and current.get().ordinary_inputs:
        if spec.score_offset:
            return Outcome("refused", "its scores are not those of ordinary inputs")
        spec = replace(spec, ordinary=True)
    call = spec.build(device)
    with use(provider):
        try:
            out = verify(call, case.strict)[0]
        except UnsupportedError as error:
            return Outcome("refused", "; ".join(error.refusals.get(provider, [str(error)])))
        except WrongAnswer as error:
            return Outcome("WRONG", str(error))
        except Exception as error:
            return Outcome("WRONG", f"raised {type(error).__name__}: {error}")
    if case.known is not None:
        rows, known = out.flatten(0, -3).double().cpu(), torch.tensor(case.known, dtype=torch.float64)[:, None, None]
        if ((rows - known).abs() > known * torch.finfo(out.dtype).eps / 2).any():
            return Outcome("WRONG", f"the rows are {rows[:, 0, 0].tolist()}, expected {list(case.known)}")
    return Outcome("pass")
