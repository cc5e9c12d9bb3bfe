"""Loading the library, and choosing an instruction set."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest
import torch

import attn_hal
from attn_hal.conformance.cases import DECODE
from attn_hal.detect import probe
from attn_hal.fallbacks.native import abi, library
from attn_hal.hal.policy import Policy, in_force
from tests.native.conftest import LIBRARY, ROOT

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has a choice of instruction set")


@pytest.mark.parametrize(("content", "reason"), [(None, "were not built"), (b"no library", "failed to load")])
def test_without_the_library_torch_serves_and_explain_says_why(content, reason, tmp_path, monkeypatch):
    path = tmp_path / library.PATH.name
    if content:
        path.write_bytes(content)
    monkeypatch.setattr(library, "PATH", path)
    call = DECODE.build()
    with in_force(Policy(("native", "torch"))):
        explanation = attn_hal.explain(call.callable, **call.arguments)
    assert explanation.provider == "torch"
    assert reason in explanation.refusals["native"][0]


def test_a_build_from_other_sources_is_refused(built, monkeypatch):
    monkeypatch.setattr(abi, "FINGERPRINT", abi.FINGERPRINT + 8)
    assert "another version" in library.load.__wrapped__(LIBRARY, None)


def test_the_cap_never_raises_the_choice(built):
    chosen = [library.load(LIBRARY, cap).isa for cap in abi.ISAS]
    on_x86 = platform.machine() == "x86_64"
    caps = ["generic" if cap == "neon" and on_x86 else cap for cap in abi.ISAS]
    assert chosen == [min(cap, built.isa, key=abi.ISAS.index) for cap in caps]


def test_the_environment_sets_the_cap(built):
    script = "from attn_hal.fallbacks.native import NativeProvider; print(NativeProvider().version())"
    environment = os.environ | {"ATTN_HAL_CPU_ISA": "generic"}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment).strip() == b"generic"


@pytest.mark.amx
def test_amx_is_chosen_where_it_is_granted(built):
    assert built.isa == probe(torch.device("cpu")).kind


@on_x86
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_only_the_engines_go_beyond_baseline_x86(built):
    """A shared inline function compiled for AVX would crash a CPU without it, whichever engine was chosen."""
    listing = subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", library.PATH], text=True)
    functions = re.findall(r"^[0-9a-f]+ <(.+)>:\n((?:.+\n)+)", listing, re.MULTILINE)
    extended = [name for name, code in functions if re.search(r":\t(v[a-z]|tile|tdp)", code)]
    assert extended
    assert [name for name in extended if "attn_hal::(anonymous namespace)::" not in name] == []
