"""ATTN_HAL_CHECK=1 catches a provider that is wrong, and lets one that is right through."""

from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import CASES, Merge, run_case
from attn_hal.conformance.cases import APPEND, DECODE, EXTEND, LATENT, SPARSE_DECODE, SPARSE_PREFILL
from attn_hal.fallbacks.reference import TorchProvider


def without(**changes):
    return lambda kernel, request: kernel(request._replace(**changes))


def lse_in_base_2(kernel, request):
    *others, lse = kernel(request)
    return *others, lse * 1.4427


def nan_in_one_head(kernel, request):
    out, lse = kernel(request)
    out[..., 1, 0] = float("nan")
    return out, lse


def appends_to_a_copy(kernel, request):
    return kernel(request._replace(v=request.v.clone()))


FAULTS = {
    "dropped-descale": (replace(DECODE, descales="v"), without(v_descale=None)),
    "dropped-window": (replace(EXTEND, window=(4, 0), values="ramp"), without(window_left=-1)),
    "dropped-rotary": (replace(APPEND, rotary_dim=64), without(rotary_cos=None)),
    "dropped-sink": (replace(SPARSE_DECODE, sinks=True), without(sinks=None)),
    "mla-lse-base": (LATENT, lse_in_base_2),
    "sparse-lse-base": (SPARSE_PREFILL, lse_in_base_2),
    "merge-base": (Merge(outputs="in_place"), without(base2=True)),
    "nan": (DECODE, nan_in_one_head),
    "cache-not-written": (APPEND, appends_to_a_copy),
}


@pytest.mark.parametrize(("spec", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_result_raises_with_provider_and_signature(spec, fault, monkeypatch, live_check):
    bind = TorchProvider.bind
    monkeypatch.setattr(TorchProvider, "bind", lambda self, signature: lambda call: fault(bind(self, signature), call))
    call = spec.build()
    message = r"ATTN_HAL_CHECK: wrong .* from torch serving \S+ on cpu \(bfloat16"
    with attn_hal.use("torch"), pytest.raises(RuntimeError, match=message):
        call.run()


@pytest.mark.parametrize("feature", dict.fromkeys(case.feature for case in CASES))
def test_right_results_pass(feature, fast_target, live_check):
    for case in CASES:
        if case.feature == feature and fast_target.promises(case.spec):
            assert run_case(case, fast_target.provider, fast_target.device).status == "pass", case.name


def test_a_bad_index_names_argument_and_provider(fast_target, live_check):
    call = DECODE.build(fast_target.device)
    call.arguments["page_table"][2, 1] = 10**6
    with pytest.raises(ValueError, match=rf"(?s)page_table\[2, 1\] is 1000000.*{fast_target.provider} serving"):
        call.run()


def test_it_leaves_the_random_state_alone(live_check):
    call, state = EXTEND.build(), torch.get_rng_state()
    call.run()
    assert torch.equal(torch.get_rng_state(), state)
