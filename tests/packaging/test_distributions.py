"""A wheel built from the sdist on a machine with no compiler. scripts/check-wheel tries the compiled one."""

import email
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
FOLDERS = ("adapters", "detect", "fallbacks", "hal")


def sources(*suffixes):
    files = [path for folder in ("attn_hal", *FOLDERS) for path in (ROOT / folder).rglob("*")]
    return {path.relative_to(ROOT).as_posix() for path in files if path.suffix in suffixes}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    pytest.importorskip("build")
    copy = tmp_path_factory.mktemp("checkout")
    for folder in ("attn_hal", *FOLDERS):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, copy)
    no_compiler = os.environ | {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=copy, env=no_compiler, check=True)
    return copy / "dist"


@pytest.fixture(scope="module")
def wheel(dist):
    with zipfile.ZipFile(*dist.glob("*.whl")) as archive:
        yield archive


def test_the_wheel_holds_every_source_under_one_name(wheel):
    expected = {f"attn_hal/{path.removeprefix('attn_hal/')}" for path in sources(".py", ".json", ".typed")}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_sdist_holds_the_cpp_sources(dist):
    with tarfile.open(*dist.glob("*.tar.gz")) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert set() < sources(".cpp", ".h") <= names


def test_installing_leaves_torch_and_triton_alone(wheel):
    metadata = email.message_from_bytes(wheel.read(next(n for n in wheel.namelist() if n.endswith("/METADATA"))))
    required = {each.name: each for each in map(Requirement, metadata.get_all("Requires-Dist")) if not each.marker}
    assert required.keys() == {"packaging", "rich", "torch", "typer"}
    assert all(version in required["torch"].specifier for version in ("2.4.1+das.opt1.dtk2504", "2.13.0+cpu", "3.0"))


def test_without_a_compiler_torch_serves(wheel, tmp_path):
    wheel.extractall(tmp_path)
    program = """
import torch, attn_hal
q = torch.ones(1, 1, 2, 16)
print(attn_hal.__file__, attn_hal.flash_attn.flash_attn_with_kvcache(q, q, 3 * q).mean().item())
print(attn_hal.explain(attn_hal.flash_attn.flash_attn_with_kvcache, q, q, q))
from attn_hal.hal.fastpath.extension import load
print("shortcut:", load())
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert f"{tmp_path / 'attn_hal' / '__init__.py'} 3.0" in output
    assert "served by torch" in output
    native, _, shortcut = output.partition("native:")[2].partition("shortcut:")
    assert "compiler" in native and "compiler" in shortcut
