"""Kernels compile in a helper's forks, and this process finds them in Triton's cache."""

import multiprocessing
from dataclasses import replace

import pytest

from attn_hal.conformance import Attention
from attn_hal.hal.dispatch import request_of

pytest.importorskip("triton", minversion="3.4")

import triton

from attn_hal.adapters.repack_kernel import PROGRAM
from attn_hal.fallbacks.triton import children, parallel
from attn_hal.fallbacks.triton.append import append_program
from attn_hal.fallbacks.triton.program import compile_program
from attn_hal.fallbacks.triton.target import Target

SM_80 = Target("cuda", 80, 32, 108, 163 << 10)
PROGRAMS = [replace(PROGRAM, warps=warps) for warps in (1, 2, 8, 16)]


def _compile(program):
    compile_program(program, SM_80)


@pytest.fixture
def compiled_here(monkeypatch, tmp_path):
    """Starts with an empty cache."""
    warps = []

    def listen(*, metadata, cache_hit, **_):
        warps.extend([metadata["num_warps"]] * (not cache_hit))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
    monkeypatch.setattr(parallel, "processes", lambda: 2)
    compile_program.cache_clear()
    return warps


@pytest.fixture
def helpers(monkeypatch):
    started, run_module = [], children.run_module
    monkeypatch.setattr(children, "run_module", lambda *a, **k: started.append(a) or run_module(*a, **k))
    return started


def test_nested_jobs_share_one_helper_even_in_a_daemon(compiled_here, helpers, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    call = Attention(new_lens=(1, 1, 1)).build()
    # Its constants are an attention kernel's. They must be spelled alike in both processes, as a set's are not.
    appending = append_program(*request_of(call.callable, **call.arguments), SM_80)
    pairs = PROGRAMS[:2], (PROGRAMS[2], appending)
    for _ in range(2):  # The second time all is on disk.
        parallel.side_by_side(lambda pair: parallel.side_by_side(_compile, pair), pairs)
        assert (compiled_here, len(helpers), compile_program.cache_info().currsize) == ([], 1, 4)
        compile_program.cache_clear()


def test_a_kernel_that_fails_raises_here_and_spoils_no_other(compiled_here):
    mistyped = replace(PROGRAM, arguments=(("*i32",), *PROGRAM.arguments[1:]))
    with pytest.raises(triton.CompilationError):
        parallel.side_by_side(_compile, [mistyped, *PROGRAMS])
    for program in PROGRAMS:
        _compile(program)
    assert compiled_here == []


def test_without_a_helper_they_compile_here(compiled_here, monkeypatch):
    monkeypatch.setattr(children.sys, "executable", "/no/such/python")
    parallel.side_by_side(_compile, PROGRAMS)
    assert compiled_here == [1, 2, 8, 16]


def test_a_job_that_compiles_nothing_runs_once(compiled_here, helpers):
    ran = []
    parallel.side_by_side(ran.append, range(5))
    assert (ran, helpers) == ([0, 1, 2, 3, 4], [])
