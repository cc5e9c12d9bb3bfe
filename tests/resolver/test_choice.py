"""Who serves a call: the order, the allow-list, the cache, `use` and `explain`."""

import asyncio
import logging
import threading
import warnings
from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.bench.machine import usable_providers
from attn_hal.conformance import Merge, verify
from attn_hal.conformance.cases import APPEND, LATENT, PREFILL
from attn_hal.conformance.judge import require_unchanged
from attn_hal.hal import registry
from tests.resolver import toy

DEFAULT_ORDER = (
    "flash_mla",
    "flashinfer",
    "aiter",
    "vllm",
    "sgl_kernel",
    "flash_attn",
    "ipex",
    "deep_gemm",
    "triton",
    "native",
    "torch",
)


def explained(spec=PREFILL):
    call = spec.build()
    return attn_hal.explain(call.callable, **call.arguments)


def asked(spec=PREFILL):
    explanation = explained(spec)
    return [*explanation.refusals, explanation.provider]


def test_the_default_order(process):
    process.set(DISABLE="native")
    assert registry.default_order() == DEFAULT_ORDER
    assert asked() == list(DEFAULT_ORDER)


def test_triton_takes_cpu_tensors_only_when_named(process):
    if obstacle := registry.load("triton").unavailable(torch.device("cpu")):
        pytest.skip(obstacle)
    assert "only when named" in explained().refusals["triton"][0]
    with attn_hal.use("triton", "torch"):
        assert asked() == ["triton"]
    process.set(PROVIDERS="triton,torch")
    assert asked() == ["triton"]


def test_a_feature_that_is_not_declared_is_refused(process):
    toy.install(process, acme="")
    assert explained().provider == "acme"
    refusals = explained(replace(PREFILL, softcap=2.0, window=(3, 0), dim=32)).refusals["acme"]
    assert refusals == ["does not support softcap", "does not support window_size", "wants head size 64", "really does"]
    assert explained(LATENT).refusals["acme"] == ["has no flash_mla_with_kvcache"]


def test_a_choice_is_made_once_whatever_the_lengths(process):
    kernels = toy.install(process, acme="")
    for lengths in ((70, 1, 9), (3, 4), (70, 1, 9)):
        with attn_hal.use("acme"):
            verify(replace(PREFILL, q_lens=lengths, k_lens=lengths).build())
    assert (len(kernels.ASKED), len(kernels.BOUND), len(kernels.RUN)) == (1, 1, 3)


def test_a_remembered_choice_does_not_outlive_its_override(process):
    kernels, call = toy.install(process, acme=""), PREFILL.build()
    call.run()
    with attn_hal.use("torch"):
        call.run()
    assert len(kernels.RUN) == 1
    call.run()
    assert len(kernels.RUN) == 2


def test_a_failed_launch_is_not_retried_elsewhere(process):
    toy.install(process, acme="def kernel(self, request):\n    raise RuntimeError('launch failed')")
    with pytest.raises(RuntimeError, match="launch failed"):
        PREFILL.build().run()


@pytest.mark.parametrize("method", ["refusals", "unavailable", "only_when_named"])
def test_a_provider_that_fails_when_asked_is_passed_over(process, method):
    toy.install(process, acme=f"def {method}(self, _):\n    raise SystemExit('no licence')")
    assert explained().refusals["acme"] == ["failed when asked: SystemExit: no licence"]
    assert ("acme" in usable_providers(torch.device("cpu"))) == (method == "refusals")
    verify(PREFILL.build())


def test_use_implies_no_torch_and_the_error_has_every_reason(process):
    toy.install(process, acme="")
    with attn_hal.use("vllm", "acme"), pytest.raises(attn_hal.UnsupportedError) as caught:
        replace(PREFILL, dim=32).build().run()
    assert caught.value.refusals == {"vllm": ["not installed"], "acme": ["wants head size 64", "really does"]}
    assert "vllm: not installed\n  acme: wants head size 64; really does" in str(caught.value)


def test_the_innermost_use_wins_and_is_undone(process):
    process.set(PROVIDERS="ipex,torch", MLA_PROVIDERS="flash_mla,torch", DISABLE="torch")
    with attn_hal.use("vllm", "torch"):
        with pytest.raises(KeyError), attn_hal.use("Flash-MLA", " TORCH "):
            assert asked() == ["flash_mla", "torch"]
            raise KeyError
        assert asked() == asked(LATENT) == ["vllm", "torch"]
    assert asked() == ["ipex", "torch", None]


def test_use_holds_in_its_own_thread_and_task_only(process):
    process.set(PROVIDERS="torch")
    seen = []
    with attn_hal.use("vllm", "torch"):
        thread = threading.Thread(target=lambda: seen.append(asked()))
        thread.start()
        thread.join()
    assert seen == [["torch"]]

    async def task(name):
        with attn_hal.use(name, "torch"):
            await asyncio.sleep(0)
            return asked()[0]

    async def both():
        return await asyncio.gather(task("vllm"), task("ipex"))

    assert asyncio.run(both()) == ["vllm", "ipex"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("tritn",), ValueError, "'tritn', expected one of: flash_mla, .*torch"),
        ((), ValueError, "no provider"),
        (("",), ValueError, "no provider"),
        ((["triton", "torch"],), TypeError, "expected provider names"),
    ],
)
def test_use_rejects(process, arguments, error, message):
    with pytest.raises(error, match=message), attn_hal.use(*arguments):
        pass


def test_explain_runs_no_kernel(process):
    kernels, call = toy.install(process, acme=""), APPEND.build()
    before = call.clone()
    PREFILL.build().run()
    assert explained().provider == "acme"
    assert attn_hal.explain(call.callable, **call.arguments).provider in ("native", "torch")
    require_unchanged(call, before)
    assert len(kernels.RUN) == 1


def test_explain_prints_well(process):
    with attn_hal.use("vllm", "torch"):
        lines = str(explained()).splitlines()
        assert explained(Merge()).refusals == {"vllm": ["has no merge_state"]}
    assert lines[0].startswith("flash_attn_varlen_func on cpu (bfloat16, heads 4/2, head size 64/64, causal")
    assert lines[1:] == ["served by torch, after:", "  vllm: not installed"]
    with attn_hal.use("vllm"):
        assert explained().provider is None
        assert "no provider can serve it" in repr(explained())


def test_explain_rejects_what_the_call_would_and_what_is_not_ours(process):
    call = PREFILL.build()
    with pytest.raises(TypeError, match="cu_seqlens_q"):
        attn_hal.explain(call.callable, **call.arguments | {"cu_seqlens_q": torch.zeros(4)})
    for function in (print, attn_hal.flash_attn.is_fa3_supported):
        with pytest.raises(TypeError, match="function is"):
            attn_hal.explain(function)


@pytest.mark.parametrize(("machine", "advice"), [("h100", "pip install triton"), ("dcu", "DTK"), ("xpu", "triton-xpu")])
def test_landing_on_torch_on_an_accelerator_warns_once(process, machine, advice):
    process.on(machine)
    process.set(DISABLE="native")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        explained()
        assert not caught
        for spec in (PREFILL, LATENT):
            call = spec.build()
            call.callable(**call.arguments)
    (warning,) = caught
    assert advice in str(warning.message) and "vllm: not installed" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("machine", "names"), [("h100", ["torch"]), ("cpu", ["vllm", "torch"])])
def test_no_warning_on_a_cpu_or_where_torch_was_asked_for_first(process, machine, names):
    process.on(machine)
    with attn_hal.use(*names):
        verify(PREFILL.build())


@pytest.mark.parametrize(("value", "lines"), [("Yes", 2), ("", 0), ("off", 0)])
def test_the_log_has_a_line_for_each_new_choice(process, caplog, value, lines):
    process.set(LOG=value, PROVIDERS="torch")
    caplog.set_level(logging.NOTSET, "attn_hal")  # So that the level is put back afterwards.
    for spec in (PREFILL, PREFILL, LATENT):
        spec.build().run()
    messages = [record.getMessage() for record in caplog.records if record.name == "attn_hal"]
    assert len(messages) == lines
    assert all(message.startswith("attn_hal: torch serves flash_") and "\n" not in message for message in messages)
