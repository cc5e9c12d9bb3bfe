"""Real cubins launched on a fake driver, which runs the portable ones in the interpreter."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import Attention, Merge, verify
from tests.machines import process  # noqa: F401

pytest.importorskip("triton", minversion="3.4")

from attn_hal.fallbacks.triton import compat, cuda_launch, program, target
from attn_hal.hal.fastpath import runner
from tests.fastpath.watching import python_frames
from tests.triton.fake_driver import STREAM, FakeDriver

CPU = torch.device("cpu", 0)
SM_80 = target.Target("cuda", 80, 32, 4, 163 << 10, CPU)
SM_90 = target.Target("cuda", 90, 32, 132, 227 << 10, CPU, gluon=True)
DECODE = Attention(heads=4, kv_heads=1, dim=32, q_lens=(1, 1), k_lens=(300, 9))
GQA = Attention(heads=32, kv_heads=8, dim=128)
PDL, CLUSTER = 6, 4
hopper = pytest.mark.skipif(compat.release() < compat.OLDEST_FOR_HOPPER, reason="this Triton has no Hopper kernels")


@pytest.fixture(params=["C++", "Python"])
def cuda(request, monkeypatch, process):  # noqa: F811
    driver, compile_program = FakeDriver(), program.compile_program
    driver.target, driver.in_cpp = SM_80, request.param == "C++"

    def compile_and_note(wanted, chip):
        kernel = compile_program(wanted, chip)
        driver.compiled[kernel.asm["cubin"]] = wanted, kernel
        return kernel

    if driver.in_cpp:
        request.getfixturevalue("extension")
    process.set(PROVIDERS="triton", NO_SHORTCUT=str(int(not driver.in_cpp)))
    monkeypatch.setattr(program, "compile_program", compile_and_note)
    monkeypatch.setattr(cuda_launch, "driver", lambda: driver)
    monkeypatch.setattr(target, "target_of", lambda device: driver.target)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    yield driver
    program.load_program.cache_clear()
    runner._device.cache_clear()


@pytest.mark.parametrize(
    "spec",
    [DECODE, replace(DECODE, out=True, lse=False), replace(DECODE, new_lens=(1, 1), rotary_dim=16), Merge()],
    ids=["decode", "into out", "append", "merge"],
)
def test_answers(cuda, spec):
    for seed in range(2):
        verify(replace(spec, seed=seed).build())
    assert {each.stream for each in cuda.launches} == {STREAM}


def test_only_cpp_launches_a_repeated_call(cuda):
    cuda.interprets, call = False, DECODE.build()
    call.run()
    assert ("start" not in python_frames(call.run)[1]) == cuda.in_cpp


def test_a_new_thread_is_given_a_context(cuda):
    DECODE.build().run()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(verify, DECODE.build()).result()
    assert len(cuda.contexts) == 2


def test_a_refused_launch_raises_the_drivers_error(cuda):
    cuda.status = 719
    with pytest.raises(RuntimeError, match="719 while launching portable_attention: as the driver words it"):
        DECODE.build().run()


@hopper
def test_a_short_decode_is_a_dependent_launch_of_clusters(cuda):
    cuda.target, cuda.interprets = SM_90, False
    replace(GQA, q_lens=(1,), k_lens=(900,)).build().run()
    (seen,) = cuda.launches
    width = seen.attributes[CLUSTER][0]
    assert width > 1 and seen.grid == (8 * width, 1, 1) and seen.attributes[PDL][0] == 1


@hopper
def test_tma_descriptors_lie_in_the_calls_scratch(cuda):
    cuda.target, cuda.interprets = SM_90, False
    replace(GQA, q_lens=(400,), k_lens=(400,)).build().run()
    ((wanted, kernel),) = [each for each in cuda.compiled.values() if each[1].metadata.global_scratch_size]
    (seen,) = [each for each in cuda.launches if each.name == kernel.name]
    scratch = seen.parameters[wanted.split_types()[0] - 1]
    assert scratch and seen.parameters[-2:] == (scratch + cuda_launch.DESCRIPTORS_AT, 0)
    assert seen.block == (32 * kernel.metadata.num_warps, 1, 1) and kernel.metadata.num_warps > wanted.warps


def test_a_kernel_with_unknown_parameters_is_left_to_triton(cuda, monkeypatch):
    DECODE.build().run()
    wanted, kernel = next(iter(cuda.compiled.values()))
    assert cuda_launch.can_launch(kernel, *wanted.split_types())
    monkeypatch.setitem(kernel.asm, "ptx", kernel.asm["ptx"].replace("\n)", ",\n.param .u64 one_more\n)", 1))
    assert not cuda_launch.can_launch(kernel, *wanted.split_types())
