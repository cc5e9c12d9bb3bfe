"""Runs a test on each instruction set that this CPU has, and on AMX's kernels through a model where it has none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attn_hal.fallbacks.native import library, provider
from attn_hal.hal.policy import Policy, in_force
from tests.conftest import missing

ROOT = Path(__file__).parents[2]
TILE_MODEL = f"-DATTN_HAL_TILE_MODEL='\"{Path(__file__).with_name('tile_model.h')}\"'"
# ci/sanitize names its own build here.
LIBRARY = Path(os.environ.get("ATTN_HAL_TEST_LIBRARY") or library.PATH)


def build(folder, flags):
    """The library as setup.py builds it, with more compiler flags."""
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", folder, "--build-temp", folder]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"CPPFLAGS": flags}, capture_output=True, text=True)
    built = list(folder.rglob(library.PATH.name))
    assert built, result.stderr
    return built[0]


@pytest.fixture(scope="session")
def built(pytestconfig):
    """The library on its best instruction set."""
    loaded = library.load(LIBRARY, None)
    if isinstance(loaded, str):
        missing(pytestconfig, "native", loaded)
    return loaded


@pytest.fixture(scope="session")
def amx(built, tmp_path_factory):
    if built.isa == "avx512" and "avx512_bf16" in Path("/proc/cpuinfo").read_text():
        return library.load(build(tmp_path_factory.mktemp("tile-model"), TILE_MODEL), "amx")
    return built


@pytest.fixture
def serve(monkeypatch):
    """`with serve(library):` sends every call to that library. Choices made inside are forgotten afterwards."""

    def serving(loaded, batch_invariant=False):
        monkeypatch.setattr(provider, "_load", lambda: loaded)
        return in_force(Policy(("native",), batch_invariant))

    return serving


@pytest.fixture(params=["amx", "avx512", "avx2", "generic"])
def isa(request, built, serve):
    loaded = request.getfixturevalue("amx") if request.param == "amx" else library.load(LIBRARY, request.param)
    if loaded.isa != request.param:
        pytest.skip(f"this CPU goes no higher than {loaded.isa}")
    with serve(loaded):
        yield loaded


@pytest.fixture
def threads():
    """Sets torch's thread count for this test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
