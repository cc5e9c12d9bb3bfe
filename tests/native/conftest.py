"""Runs a test on each instruction set that this CPU has."""

import contextlib
import functools
import os
import platform
from pathlib import Path

import pytest

from attn_hal.fallbacks.native import library, provider
from attn_hal.hal.policy import Policy, in_force
from tests.conftest import missing
from tests.machines import process  # noqa: F401
from tests.native.emulated import Emulator

ROOT = Path(__file__).parents[2]
# ci/sanitize names its own build here, in which any CPU with AVX-512, VBMI and GFNI runs AMX's kernels on a model.
LIBRARY = Path(os.environ.get("ATTN_HAL_TEST_LIBRARY") or library.PATH)
# ci/aarch64 puts qemu's arguments here. Of the CPUs that it plays, the first has BF16, and the second only Armv8.0.
EMULATED = os.environ.get("ATTN_HAL_TEST_EMULATED")
EMULATED_CPUS = {"neon-bf16": "max", "neon-float32": "cortex-a53"}
ISAS = ["neon", "generic"] if platform.machine() in ("aarch64", "arm64") else ["amx", "avx512", "avx2", "generic"]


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


@pytest.fixture(scope="session")
def emulator_of(tmp_path_factory):
    with contextlib.ExitStack() as running:

        def start(cpu):
            command = ["qemu-aarch64", "-cpu", cpu, *EMULATED.split()]
            return running.enter_context(contextlib.closing(Emulator(command, tmp_path_factory.mktemp(cpu) / "arena")))

        yield functools.cache(start)


@pytest.fixture(params=EMULATED_CPUS if EMULATED else ISAS)
def isa(request, built, serve, monkeypatch):
    if EMULATED:
        loaded = request.getfixturevalue("emulator_of")(EMULATED_CPUS[request.param]).library(monkeypatch)
        assert loaded.isa == "neon"
    elif (loaded := library.load(LIBRARY, request.param)).isa != request.param:
        pytest.skip(f"this CPU goes no higher than {loaded.isa}")
    with serve(loaded):
        yield loaded
