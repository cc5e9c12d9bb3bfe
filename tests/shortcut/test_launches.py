"""Recipes that launch CUDA kernels."""

import ctypes
import struct
from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import compare, verify
from attn_hal.conformance.cases import DECODE, EXTEND, LATENT, SPARSE_DECODE, SPARSE_PREFILL
from attn_hal.hal.request import Request
from attn_hal.hal.shortcut.recipe import Launch, Pointer, Recipe
from tests.safety.kernels import assert_same_bits, served
from tests.shortcut.watching import python_frames

_CONFIG = struct.Struct("7IPPI4x")
_ON_THE_GPU = {
    "decode": DECODE,
    "4-D q": replace(DECODE, packed_q=False),
    "into out": replace(DECODE, out=True),
    "long decode": replace(DECODE, k_lens=(9000, 1, 700)),
    "extend": replace(EXTEND, q_lens=(300, 1, 70), k_lens=(400, 9, 70)),
    "MLA": LATENT,
    "MLA into out": replace(LATENT, q_lens=(2, 2, 2), out=True),
    "sparse decode": SPARSE_DECODE,
    "sparse prefill": SPARSE_PREFILL,
}


class Driver:
    """Stands for cuLaunchKernelEx."""

    def __init__(self, status=0):
        self.launches = []

        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.POINTER(ctypes.c_void_p))
        def launch(config, function, parameters, extra):
            assert (parameters, extra[0], extra[2], extra[4]) == (None, 1, 2, None)
            block = ctypes.string_at(extra[1], ctypes.c_size_t.from_address(extra[3]).value)
            self.launches.append((_CONFIG.unpack(ctypes.string_at(config, _CONFIG.size)), function, block))
            return status

        self.function, self.address = launch, ctypes.cast(launch, ctypes.c_void_p).value


def _runner(shortcut, driver, current_device=None, capturing=False, constant=None, stream=None):
    recipe = Recipe(shortcut)
    q = recipe.field(0) if constant is None else recipe.constant(constant)
    out = recipe.allocate((2, 5), torch.bfloat16, q)
    config, block = _CONFIG.pack(6, 1, 1, 128, 1, 1, 4096, 0, 0, 0), struct.pack("3Pq", 0, 0, 0, 42)
    recipe.launch(Launch(driver.address, 77, config, block, [Pointer(0, q), Pointer(16, out, 128)], driver))
    recipe.results = [out]
    runner = shortcut.Runner(lambda each: "python", None, 3, current_device, lambda n: 1000 + n, lambda: capturing)
    runner.add(recipe, stream)
    return runner


def test_a_launch_gets_this_calls_addresses_and_stream(shortcut):
    driver = Driver()
    runner, queries = _runner(shortcut, driver), [torch.zeros(4), torch.zeros(4)]
    outs = [runner(Request(q, None, None))[0] for q in queries]
    assert [(out.shape, out.dtype, out.is_contiguous()) for out in outs] == [((2, 5), torch.bfloat16, True)] * 2
    assert driver.launches == [
        ((6, 1, 1, 128, 1, 1, 4096, 1003, 0, 0), 77, struct.pack("3Pq", q.data_ptr(), 0, out.data_ptr() + 128, 42))
        for q, out in zip(queries, outs, strict=True)
    ]


@pytest.mark.parametrize(
    ("situation", "in_python"),
    [
        ({"current_device": lambda: 3}, False),
        ({"current_device": lambda: 0}, True),
        ({"stream": 1003}, False),
        ({"stream": 5}, True),
        ({"capturing": True}, False),
        ({"constant": torch.zeros(4)}, False),
        ({"constant": torch.zeros(4), "capturing": True}, True),
    ],
)
def test_python_serves_another_device_or_stream_and_a_capture_of_constants(shortcut, situation, in_python):
    driver = Driver()
    result = _runner(shortcut, driver, **situation)(Request(torch.zeros(4), None, None))
    assert (result == "python", len(driver.launches)) == (in_python, not in_python)


def test_python_takes_over_a_launch_that_the_driver_refuses(shortcut):
    assert _runner(shortcut, Driver(status=201))(Request(torch.zeros(4), None, None)) == "python"


@pytest.mark.parametrize("name", _ON_THE_GPU)
def test_a_repeated_call_reaches_the_gpu_without_python(shortcut, gpu_target, name):
    calls = [served(replace(_ON_THE_GPU[name], seed=seed).build("cuda")) for seed in range(3)]
    if gpu_target.provider not in ("triton", "vllm", "flash_mla") or torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only these providers are known to take the shortcut, on SM90")
    if (gpu_target.provider, name) == ("flash_mla", "MLA into out"):
        pytest.skip("only vLLM's build writes to `out`")
    first = [each.clone() for each in verify(calls[0])]
    verify(calls[1])
    results, frames = python_frames(calls[2].run)
    assert frames == []
    compare(calls[2], results)
    assert_same_bits(calls[0].run(), first)
