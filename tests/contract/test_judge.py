"""The checks that judge every provider can fail."""

import math
from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import CASES, Call, WrongAnswer, run_case, verify
from attn_hal.conformance.cases import APPEND, DECODE, EXTEND


def tampered(call, tamper):
    class Tampered(Call):
        def run(self):
            results = super().run()
            return tamper(self.arguments, *results) or results

    return Tampered(call.function, call.arguments)


def assign(tensor, index, value):
    tensor[index] = value


def just_past(tensor):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.shape[-1])


EMPTY_ROWS = replace(EXTEND, q_lens=(2, 3, 1))
TAMPERS = {
    "out at": (DECODE, lambda a, out, lse: assign(out, (2, 3, 63), out[2, 3, 63] + 0.2)),
    "L2 error of the token": (replace(DECODE, k_lens=(37, 1, 30_000)), lambda a, out, lse: assign(out, 2, 0)),
    "is nan": (DECODE, lambda a, out, lse: assign(out, (0, 0, 0), math.nan)),
    "lse at": (DECODE, lambda a, out, lse: assign(lse, (1, 1), lse[1, 1] + 0.02)),
    "is inf, expected -inf": (EMPTY_ROWS, lambda a, out, lse: assign(lse, (0, 2), math.inf)),
    "empty row": (EMPTY_ROWS, lambda a, out, lse: assign(out, (2, 0, 0), 1e-6)),
    "lse is": (DECODE, lambda a, out, lse: (out, lse.T)),
    "float32": (DECODE, lambda a, out, lse: (out.float(), lse)),
    "contiguous": (DECODE, lambda a, out, lse: (out.mT.contiguous().mT, lse)),
    "in L2": (replace(DECODE, dtype=torch.float8_e4m3fn), lambda a, out, lse: (out * 1.06, lse)),
    "not the tensor returned": (replace(DECODE, out=True), lambda a, out, lse: (out.clone(), lse)),
    "cache_seqlens, or": (APPEND, lambda a, out, lse: assign(a["cache_seqlens"], 0, 39)),
    "v_cache, after": (APPEND, lambda a, out, lse: assign(a["v_cache"], (0, 39), 0)),
    "out, or the memory": (replace(DECODE, out=True, layout="fused"), lambda a, out, lse: assign(just_past(out), 0, 0)),
}


@pytest.mark.parametrize("message", TAMPERS)
def test_a_tampered_result_is_caught(message):
    spec, tamper = TAMPERS[message]
    with pytest.raises(WrongAnswer, match=message):
        verify(tampered(spec.build(), tamper))


def test_outcomes():
    ramp = next(case for case in CASES if case.name == "window-ramp")
    assert run_case(ramp, "torch").status == "pass"
    assert run_case(replace(ramp, known=(84.0,)), "torch").status == "WRONG"
    assert run_case(replace(ramp, spec=replace(ramp.spec, heads=3)), "torch").status == "WRONG"
    assert run_case(replace(ramp, spec=replace(ramp.spec, dtype=torch.float32)), "triton").status == "refused"


def test_inputs_are_hostile():
    arguments = replace(DECODE, window=(20, 0)).build().arguments
    assert int((~arguments["v_cache"][..., 0, 0].isnan()).sum()) == 21 + 1 + 21
    assert {-1, 2147480000} <= set(arguments["page_table"].flatten().tolist())
