"""Runs a test on each instruction set that this CPU has."""

import os
from pathlib import Path

import pytest

from attn_hal.fallbacks.native import library, provider
from attn_hal.hal.policy import Policy, in_force
from tests.conftest import missing

ROOT = Path(__file__).parents[2]
# ci/sanitize names its own build here, in which any CPU with AVX-512, VBMI and GFNI runs AMX's kernels on a model.
LIBRARY = Path(os.environ.get("ATTN_HAL_TEST_LIBRARY") or library.PATH)


@pytest.fixture(scope="session")
def built(pytestconfig):
    """The library on its best instruction set."""
    loaded = library.load(LIBRARY, None)
    if isinstance(loaded, str):
        missing(pytestconfig, "native", loaded)
    return loaded


@pytest.fixture
def serve(monkeypatch):
    """`with serve(library):` sends every call to that library. Choices made inside are forgotten afterwards."""

    def serving(loaded, batch_invariant=False):
        monkeypatch.setattr(provider, "_load", lambda: loaded)
        return in_force(Policy(("native",), batch_invariant))

    return serving


@pytest.fixture(params=["amx", "avx512", "avx2", "generic"])
def isa(request, built, serve):
    loaded = library.load(LIBRARY, request.param)
    if loaded.isa != request.param:
        pytest.skip(f"this CPU goes no higher than {loaded.isa}")
    with serve(loaded):
        yield loaded
