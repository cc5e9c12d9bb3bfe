"""The C++ that allocates results and launches kernels."""

import ctypes
import struct
from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import compare, verify
from attn_hal.conformance.cases import DECODE, EXTEND, LATENT, SPARSE_DECODE, SPARSE_PREFILL
from attn_hal.hal.fastpath.runner import LAUNCH_HEADER
from attn_hal.hal.ops import Request
from tests.fastpath.watching import python_frames
from tests.safety.kernels import assert_same_bits, served

_CONFIG = struct.Struct("7IPPI4x")
_REPEATED = {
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


def _runner(extension, driver, current_device=None):
    launch = struct.pack(LAUNCH_HEADER + "3PqP", 6, 1, 1, 128, 1, 1, 4096, 0, 0, 0, 77, 32, 128, 0, 0, 0, 42, 0)
    device, operands = (3, current_device, lambda n: 1000 + n, driver.address), (0, None, ((2, 5), torch.bfloat16))
    return extension.Runner(lambda each: "python", device, operands, (2, 1), [launch])


def test_a_launch_gets_this_calls_addresses_and_stream(extension):
    driver = Driver()
    runner, queries = _runner(extension, driver), [torch.zeros(4), torch.zeros(4)]
    outs = [runner(Request(q, None, None))[0] for q in queries]
    assert [(out.shape, out.dtype, out.is_contiguous()) for out in outs] == [((2, 5), torch.bfloat16, True)] * 2
    assert driver.launches == [
        ((6, 1, 1, 128, 1, 1, 4096, 1003, 0, 0), 77, struct.pack("3PqP", q.data_ptr(), 0, out, 42, out + 128))
        for q, out in zip(queries, map(torch.Tensor.data_ptr, outs), strict=True)
    ]


@pytest.mark.parametrize(("current", "in_python"), [(3, False), (0, True)])
def test_python_serves_while_another_device_is_current(extension, current, in_python):
    driver = Driver()
    result = _runner(extension, driver, lambda: current)(Request(torch.zeros(4), None, None))
    assert (result == "python", len(driver.launches)) == (in_python, not in_python)


def test_python_takes_over_a_launch_that_the_driver_refuses(extension):
    assert _runner(extension, Driver(status=201))(Request(torch.zeros(4), None, None)) == "python"


@pytest.mark.parametrize("name", _REPEATED)
def test_a_repeated_call_reaches_its_kernel_without_python(extension, fast_target, name):
    if fast_target.provider not in ("triton", "native") or (fast_target.device == "cuda" and torch.version.hip):
        pytest.skip("only our own kernels, on NVIDIA or the CPU, are launched from C++")
    calls = [served(replace(_REPEATED[name], seed=seed).build(fast_target.device)) for seed in range(3)]
    first = [each.clone() for each in verify(calls[0])]
    verify(calls[1])
    results, frames = python_frames(calls[2].run)
    assert frames == []
    compare(calls[2], results)
    assert_same_bits(calls[0].run(), first)
