"""The environment variables."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from attn_hal.conformance.cases import DECODE, LATENT, PREFILL, SPARSE_DECODE, SPARSE_PREFILL
from attn_hal.hal.settings import VARIABLES, Settings, parse
from tests.resolver.test_choice import asked, explained


@pytest.mark.parametrize(
    "text", ["flash_mla,torch", " Flash-MLA , TORCH ,", "flash_mla torch", "flash_mla,,torch,torch"]
)
def test_spellings_of_a_list(text):
    names = ("flash_mla", "torch")
    environment = dict.fromkeys(("ATTN_HAL_PROVIDERS", "ATTN_HAL_MLA_PROVIDERS", "ATTN_HAL_DISABLE"), text)
    assert parse(environment) == Settings(providers=names, mla_providers=names, disable=names)


@pytest.mark.parametrize("text", ["", " ", ","])
def test_an_empty_value_is_no_value(text):
    assert parse(dict.fromkeys(VARIABLES, text)) == Settings()


@pytest.mark.parametrize(
    ("texts", "value"), [(["1", "true", " Yes", "ON,"], True), (["0", "False", "no", "off"], False)]
)
def test_switches(texts, value):
    assert {parse({"ATTN_HAL_LOG": text}).log for text in texts} == {value}


@pytest.mark.parametrize(
    ("variable", "value", "valid"),
    [
        (
            "PROVIDERS",
            "torch,tritn",
            "flash_mla, flashinfer, aiter, vllm, sgl_kernel, flash_attn, ipex, deep_gemm, triton",
        ),
        ("MLA_PROVIDERS", "mla", "flash_mla, flashinfer"),
        ("DISABLE", "fa3", "flash_mla, flashinfer"),
        ("DEVICE", "hygon", "cuda, rocm, dcu, xpu, amx, cpu"),
        ("DEVICE", "dcu,rocm", "cuda, rocm"),
        ("LOG", "verbose", "1, true, yes, on"),
    ],
)
def test_an_unknown_name_is_an_error_that_lists_the_valid_ones(process, variable, value, valid):
    process.set(**{variable: value})
    for _ in range(2):
        with pytest.raises(ValueError, match=f"ATTN_HAL_{variable} has .*expected one of: {valid}"):
            PREFILL.build().run()


def test_providers_are_the_only_ones_allowed_in_their_order(process):
    process.set(PROVIDERS="ipex,vllm")
    assert asked() == asked(LATENT) == ["ipex", "vllm", None]


def test_mla_providers_win_for_flash_mla_alone(process):
    process.set(PROVIDERS="ipex,torch", MLA_PROVIDERS="vllm,torch")
    assert asked() == ["ipex", "torch"]
    assert asked(LATENT) == asked(SPARSE_PREFILL) == ["vllm", "torch"]


@pytest.mark.parametrize("order", [{}, {"PROVIDERS": "native,torch"}, {"MLA_PROVIDERS": "native,torch"}])
def test_disable_takes_a_name_out_of_every_order(process, order):
    process.set(DISABLE="native", **order)
    explanation = explained(LATENT)
    assert (explanation.provider, explanation.refusals["native"]) == ("torch", ["disabled by ATTN_HAL_DISABLE"])


def test_the_environment_is_read_at_the_first_call(process, monkeypatch):
    monkeypatch.setenv("ATTN_HAL_PROVIDERS", "torch")
    assert asked() == ["torch"]
    monkeypatch.setenv("ATTN_HAL_PROVIDERS", "vllm")
    assert asked() == ["torch"]


def test_the_docs_list_every_variable():
    table = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert set(re.findall(r"^\| `(ATTN_HAL_\w+)`", table, re.MULTILINE)) == set(VARIABLES)


def test_prefixes_are_shared_unless_a_setting_or_the_call_forbids_it(process):
    def shares(spec):
        return explained(spec).signature.shares_prefixes

    assert shares(DECODE) is shares(LATENT) is None
    process.set(SHARED_PREFIX="0")
    assert shares(DECODE) is False
    process.set(SHARED_PREFIX="1")
    assert shares(DECODE) is shares(LATENT) is True
    assert {shares(spec) for spec in (PREFILL, SPARSE_DECODE, replace(DECODE, num_splits=1))} == {False}
    process.set(BATCH_INVARIANT="1")
    assert shares(DECODE) is False
