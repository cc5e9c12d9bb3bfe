"""The checks that judge every provider can fail."""

import math
from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import CASES, Attention, Call, WrongAnswer, compare, run_case, verify
from attn_hal.conformance.cases import ABSORBED, APPEND, DECODE, EXTEND, LATENT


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


@pytest.mark.parametrize("noise", [False, True], ids=["gain", "noise"])
@pytest.mark.parametrize("base", [DECODE, LATENT, ABSORBED], ids=["gqa", "mla", "qv"])
@pytest.mark.parametrize("keys", [5, 3000])
def test_three_percent_in_one_sequence_is_caught(base, keys, noise):
    def tamper(arguments, out, lse):
        signs = torch.randn(out.shape[1:], generator=torch.Generator().manual_seed(0)).sign() if noise else 1
        out[2] = out[2].float() * (1 + 0.03 * signs)

    with pytest.raises(WrongAnswer):
        verify(tampered(replace(base, k_lens=(37, 1, keys)).build(), tamper))


@pytest.mark.parametrize("factor", [0, 0.85])
def test_fp8_is_judged_token_by_token(factor):
    call = replace(DECODE, k_lens=(1, 1, 3000), dtype=torch.float8_e4m3fn).build()
    with pytest.raises(WrongAnswer, match=r"token at \[2\]"):
        verify(tampered(call, lambda a, out, lse: assign(out, 2, out[2] * factor)))


@pytest.mark.parametrize("scale", [0.1, 2.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_a_kernel_may_round_p_to_the_type_of_q(dtype, scale):
    call = Attention(q_lens=(300,), k_lens=(300,), heads=1, kv_heads=1, dim=32, dtype=dtype, scale=scale)
    call = replace(call, page_size=None, packed_q=False, lengths="implied", lse=False).build()
    q, k, v = (call.arguments[name][0, :, 0].float() for name in ("q", "k_cache", "v_cache"))
    scores = (q @ k.T * scale).masked_fill(torch.ones(300, 300).triu(1).bool(), -math.inf)
    p = (scores - scores.amax(1, keepdim=True)).exp() * 3.3  # As under a row_max that lags.
    out = p.to(dtype).float() @ v / p.sum(1, keepdim=True)
    compare(call, [out[None, :, None].to(torch.bfloat16 if dtype.itemsize == 1 else dtype)])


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
