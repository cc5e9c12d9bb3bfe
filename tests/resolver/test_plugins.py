"""Providers from other packages."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import attn_hal
from attn_hal import indexer
from attn_hal.cli import app
from attn_hal.conformance import Merge, verify
from attn_hal.conformance.cases import PREFILL
from attn_hal.hal import registry
from attn_hal.hal.api_versions import version_of
from attn_hal.plugin import Feature, Op
from tests.resolver import toy
from tests.resolver.test_choice import DEFAULT_ORDER, explained

_ROOT = Path(__file__).parents[2]


def test_the_documented_plug_in_installs_and_passes_check(tmp_path):
    page = (_ROOT / "docs" / "plugins.md").read_text()
    files = dict(re.findall(r"```(?:toml|python)\n# (\S+)\n(.*?)```", page, re.DOTALL))
    assert files.keys() == {"pyproject.toml", "acme_attention.py"}
    assert sum(text.count("\n") for text in files.values()) < 50
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name, text in files.items():
        (source / name).write_text(text)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([*pip, site, source], check=True, capture_output=True)

    check = [sys.executable, "-m", "attn_hal", "check", "--provider", "acme", "--device", "cpu", "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(_ROOT)])}
    result = subprocess.run(
        [*check, "--cases", "varlen,empty,softcap"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    statuses = {each["case"]: each["status"] for each in json.loads(result.stdout)["results"]}
    assert (statuses["varlen-cached-prefix"], statuses["softcap-varlen"]) == ("pass", "refused")


def test_each_says_where_it_goes(process):
    toy.install(process, usual="", first="before = 'Flash-MLA'", last="before = 'torch'", ahead="before = 'usual'")
    expected = ("first", *DEFAULT_ORDER[:8], "ahead", "usual", "triton", "native", "last", "torch")
    assert registry.default_order() == expected
    with attn_hal.use("LAST"):
        verify(PREFILL.build())


def test_two_that_each_want_to_precede_the_other_both_get_a_place(process):
    toy.install(process, one="before = 'two'", two="before = 'one'")
    assert registry.default_order()[8:11] == ("two", "one", "triton")


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("before = 'cuda'", "before has 'cuda', expected one of: flash_mla"),
        ("features = {'causal'}", "expected a frozenset of Feature"),
        ("api_version = '2'", "api_version is '2', expected an int"),
        ("def __init__(self):\n    raise SystemExit('no driver')", "SystemExit: no driver"),
        ("def __new__(cls):\n    return 3", "expected an attn_hal.plugin.Provider"),
    ],
)
def test_a_broken_one_is_passed_over_with_its_reason(process, body, why):
    toy.install(process, broken=body, sound="")
    explanation = explained()
    assert explanation.provider == "sound"
    assert why in explanation.refusals["broken"][0]


def test_one_whose_import_ends_the_process(process):
    process.install({"fatal.py": "import os\nos._exit(3)"}, "fatal", entry_points=["fatal = fatal:Provider"])
    assert "ends the process (status 3)" in explained().refusals["fatal"][0]


def test_a_disabled_one_is_not_imported(process):
    toy.install(process, imported=False, acme="")
    process.set(DISABLE="acme")
    assert explained().refusals["acme"] == ["disabled by ATTN_HAL_DISABLE"]
    assert "toy_kernels" not in sys.modules


def test_none_can_take_a_built_in_name(process):
    kernels = toy.install(process, torch="")
    with pytest.warns(UserWarning, match="'torch' is taken"), attn_hal.use("torch"):
        verify(PREFILL.build())
    assert not kernels.RUN


@pytest.mark.parametrize("results", ["attend(request)[0]", "attend(request)[0], None", "attend(request)[::-1]", "None"])
def test_results_of_another_form_name_the_plug_in(process, results):
    toy.install(process, acme=f"def kernel(self, request):\n    return {results}")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"The plug-in acme returned .*expected a tuple that begins with out"):
            PREFILL.build().run()


@pytest.mark.parametrize("body", ["raise OSError('no kernel image')", "return 'no kernel image'"])
def test_one_that_cannot_bind_is_passed_over(process, body):
    toy.install(process, acme=f"def bind(self, signature):\n    {body}")
    assert "no kernel image" in explained().refusals["acme"][0]
    verify(PREFILL.build())
    attn_hal.warmup(heads=4, kv_heads=2, head_size=64, device="cpu")


@pytest.mark.parametrize(
    ("method", "returned", "reason"),
    [
        ("unavailable", "OSError('no driver')", "no driver"),
        ("unavailable", "True", "True"),
        ("refusals", "[64]", "64"),
        ("refusals", "'too wide'", "too wide"),
    ],
)
def test_a_reason_that_is_no_string_is_still_a_reason(process, method, returned, reason):
    body = f"def {method}(self, _):\n    return {returned}\ndef version(self):\n    raise OSError"
    toy.install(process, acme=body)
    assert explained().refusals["acme"] == [reason]
    assert reason in CliRunner().invoke(app, ["doctor"], env={"COLUMNS": "200"}, catch_exceptions=False).stdout


def test_a_plan_is_never_given_another_hint_than_it_was_made_for(process):
    body = """
    def bind(self, signature):
        from attn_hal.plugin import Planner

        class Baking(Planner):
            def plan(self, request):
                hint = request.max_seqlen_k
                return lambda request: RUN.append(hint) or attend(request)

        return Baking()
    """
    kernels, call = toy.install(process, acme=body), PREFILL.build()
    for hint in (100, 100, 200, 100):
        call.replace(max_seqlen_k=hint).run()
    assert kernels.RUN == [100, 100, 200, 100]


@pytest.mark.parametrize("last", ["merge(request)", "return merge(request._replace(v_merged=request.v_a.clone()))"])
def test_a_merge_reaches_the_callers_tensors_once(process, last):
    body = f"""
    ops = frozenset({{Op.MERGE}})
    features = frozenset(Feature)
    def refusals(self, signature):
        return []
    def kernel(self, request):
        from attn_hal.fallbacks.reference.merge import merge
        RUN.append(request.op)
        {last}
    """
    kernels = toy.install(process, acme=body)
    for _ in range(2):
        verify(Merge().build())
    assert len(kernels.RUN) == 2


@pytest.mark.parametrize(("version", "served"), [("", []), ("api_version = 2", [Op.VARLEN, Op.TOPK])])
def test_claiming_everything_claims_nothing_newer_than_the_plug_in(process, version, served):
    body = f"""
    {version}
    ops, features = frozenset(Op), frozenset(Feature) - {{Feature.SOFTCAP}}
    def refusals(self, signature):
        return []
    def kernel(self, request):
        RUN.append(request.op)
        return (request.out,) if request.op is Op.TOPK else attend(request)
    """
    kernels, call = toy.install(process, acme=body), PREFILL.build()
    verify(call)
    verify(call.replace(alibi_slopes=torch.linspace(0.1, 0.5, PREFILL.heads)))
    indexer.topk(torch.randn(1, 8), torch.tensor([8], dtype=torch.int32), 2)
    assert [Op.VARLEN, *served] == kernels.RUN


def test_every_op_and_feature_has_a_version_and_the_released_ones_keep_theirs():
    versions = [version_of(each) for each in (*Op, *Feature)]
    assert (versions.count(1), versions.count(2)) == (6 + 31, 3 + 13)
