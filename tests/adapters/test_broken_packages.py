"""Whatever is wrong with a package or a machine, the next provider serves the call and `doctor` says why."""

import json
import struct
import subprocess
import sys
import textwrap
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

import attn_hal
from attn_hal.adapters import binaries, packages
from attn_hal.cli import app
from attn_hal.conformance import verify
from attn_hal.conformance.cases import DECODE, LATENT, PREFILL
from attn_hal.detect.classify import classify
from tests.adapters.stand_ins import flash_attn, flash_mla, intel, module, package, vllm
from tests.machines import MACHINES

pytestmark = pytest.mark.filterwarnings("ignore:attn_hal fell back")

_SOUND_FLASH_MLA = "from tests.adapters.stand_ins import flash_mla as _m\nglobals().update(vars(_m.dense_only()))"
_MUST_NOT_LOAD = "import pathlib\npathlib.Path(__file__).with_name('imported').touch()"
_CALLS = {"MLA decode": LATENT, "varlen prefill": PREFILL, "decode, page 1": replace(DECODE, lse=False)}


def passed_over(provider, why, label="MLA decode", served_by=("native", "torch")):
    call = _CALLS[label].build()
    explanation = attn_hal.explain(call.callable, **call.arguments)
    assert explanation.provider in served_by
    assert why in "; ".join(explanation.refusals[provider])
    verify(call)
    result = CliRunner().invoke(app, ["doctor", "--json", "--device", "cpu"])
    assert why in "; ".join(json.loads(result.stdout)["devices"][0]["calls"][label]["refusals"][provider])


def elf(section, content):
    names = b"\0.shstrtab\0" + section + b"\0"
    table = 64 + len(names) + len(content)
    header = b"\x7fELF\x02\x01".ljust(0x28, b"\0") + struct.pack("<Q10xHHH", table, 64, 2, 0)
    entries = [(1, 64, len(names)), (11, 64 + len(names), len(content))]
    return header + names + content + b"".join(struct.pack("<I20xQQ24x", *entry) for entry in entries)


def cuda_library(*archs, ptx=False, specific=False):
    entries = [struct.pack("<H2xIQ12xI8xQ24x", 1 if ptx else 2, 64, 8, arch, specific << 20) for arch in archs]
    return elf(b".nv_fatbin", b"".join(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 72) + entry for entry in entries))


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("raise ImportError('cuda.so: undefined symbol: _ZN3c105ErrorC2E')", "undefined symbol"),
        ("raise OSError('libcudart.so.12: cannot open shared object file')", "libcudart"),
        ("import a_dependency_that_is_missing", "a_dependency_that_is_missing"),
        ("def f(:", "SyntaxError"),
        ("raise SystemExit(127)", "SystemExit"),
        ("raise BaseException('a panic')", "a panic"),
        ("import os\nos._exit(0)", "ends the process (status 0)"),
        ("import os\nos.write(2, b'bad ISA')\nos.kill(os.getpid(), 9)", "ends the process (status -9): bad ISA"),
    ],
)
def test_an_import_that_fails_hides_no_sound_package(process, source, why):
    process.on("h100")
    process.install({"flash_mla/__init__.py": source})
    process.imports(vllm.new())
    passed_over("flash_mla", why, served_by=["vllm"])


def test_an_import_that_hangs(process, monkeypatch):
    monkeypatch.setattr(packages, "_TRIAL_SECONDS", 0.5)
    process.on("h100")
    process.install({"flash_mla/__init__.py": "import time\ntime.sleep(60)"})
    passed_over("flash_mla", "did not finish")


def test_a_broken_route_hides_no_other_in_its_package(process):
    process.on("h100")
    process.install({"flash_attn_interface.py": "raise ImportError('undefined symbol')"})
    process.imports([flash_attn.version_2()])
    call = PREFILL.build()
    assert attn_hal.explain(call.callable, **call.arguments).provider == "flash_attn"
    verify(call)


def test_ipex_beside_another_torch_is_never_imported(process):
    name = "intel_extension_for_pytorch"
    process.install({f"{name}/__init__.py": _MUST_NOT_LOAD}, name, "2.3.100+cpu")
    passed_over("ipex", "is built for torch==2.3.*", "decode, page 1")
    assert not (process.folder / name / "imported").exists()


def test_a_package_pinned_to_another_torch_is_never_imported(process):
    process.on("h100")
    process.install({"vllm/__init__.py": _MUST_NOT_LOAD}, "vllm", "0.5.0", requires=["torch==2.3.0", "numpy"])
    passed_over("vllm", "vllm 0.5.0 is built for torch==2.3.0")
    assert not (process.folder / "vllm" / "imported").exists()


@pytest.mark.parametrize(
    ("need", "fits"),
    [
        ("torch==2.9.1", True),
        ("torch==2.9.0+cu128", True),
        ("torch==2.9.*", True),
        ("torch", True),
        ("torch>=2.4,<2.10", True),
        ("torch==2.8.0; extra == 'test'", True),
        ("torchvision==0.1", True),
        ("torch==2.8.0", False),
        ("torch>=2.10", False),
        ("Torch (<2.9)", False),
    ],
)
def test_torch_requirements(process, need, fits):
    process.install({}, "some-kernels", requires=[need, "not a requirement!"])
    assert (packages.torch_mismatch(packages.distribution("some-kernels"), "2.9.0a0+das.opt1") is None) == fits


def test_a_package_built_for_another_architecture(process):
    process.on("h100")
    process.install({"flash_mla/__init__.py": _SOUND_FLASH_MLA, "flash_mla/cuda.so": cuda_library(100, 120)})
    passed_over("flash_mla", "cuda.so was built for sm_100, sm_120, and this device is sm_90")


@pytest.mark.parametrize(
    ("library", "runs_on"),
    [
        (cuda_library(80), {"a100"}),
        (cuda_library(90, 100, specific=True), {"h100", "b200"}),
        (cuda_library(90, ptx=True), {"h100", "b200", "rtx5090"}),
        (cuda_library(90, ptx=True, specific=True), {"h100"}),
        (elf(b".hip_fatbin", b"__CLANG_OFFLOAD_BUNDLE__\0hipv4-amdgcn-amd-amdhsa--gfx942:xnack-\0"), {"mi300"}),
        (elf(b".text", b"no device code"), None),
        (cuda_library(80)[:100], None),
        (b"", None),
    ],
    ids=["sass", "specific", "ptx", "specific-ptx", "hip", "silent", "cut-short", "empty"],
)
def test_where_a_library_runs(tmp_path, library, runs_on):
    path, gpus = tmp_path / "kernels.so", {"a100", "h100", "b200", "rtx5090", "mi250", "mi300", "dcu"}
    path.write_bytes(library)
    accepted = {gpu for gpu in gpus if binaries.architecture_mismatch([path], classify(MACHINES[gpu])) is None}
    assert accepted == (runs_on or gpus)


def _another_api():
    def flash_mla_with_kvcache(query, latent, rope, plan):
        raise AssertionError("called")

    return module("flash_mla", flash_mla_with_kvcache, flash_mla.dense_only().get_mla_metadata)


@pytest.mark.parametrize(
    ("machine", "modules", "provider", "label", "why"),
    [
        ("h100", [_another_api()], "flash_mla", "MLA decode", "has another API: it takes no q"),
        ("h100", [module("flash_mla")], "flash_mla", "MLA decode", "has no get_mla_metadata"),
        ("b200", [flash_mla.blackwell_only()], "flash_mla", "MLA decode", "has dropped dense decode"),
        ("h100", [flash_mla.with_legacy(built=False)], "flash_mla", "MLA decode", "has_legacy() says no"),
        ("h100", vllm.old(verdict=(False, "not compiled")), "vllm", "MLA decode", "says no: not compiled"),
        ("h100", vllm.new(generations=()), "vllm", "varlen prefill", "is_fa_version_supported(3) says no"),
        ("b200", [flash_mla.object_plans()], "flash_mla", "MLA decode", "no dense decode on SM100"),
        ("b200", package(flash_attn.sgl(has_fa4=False)), "sgl_kernel", "varlen prefill", "has no FA4"),
        ("a100", package(flash_attn.version_4()), "flash_attn", "varlen prefill", "has no flash_attn_varlen_func"),
        ("rtx5090", [flash_mla.object_plans()], "flash_mla", "MLA decode", "has no kernel for NVIDIA GeForce"),
        ("mi250", [flash_mla.object_plans()], "flash_mla", "MLA decode", "(rocm, gfx90a)"),
        ("mi250", vllm.new(), "vllm", "varlen prefill", "(rocm, gfx90a)"),
        ("amx-refused", [module("sgl_kernel")], "sgl_kernel", "decode, page 1", "has no kernel for Xeon"),
        ("amx", [module("sgl_kernel")], "sgl_kernel", "decode, page 1", "has no decode_attention_cpu"),
        ("cpu", [intel.ipex("xpu")], "ipex", "decode, page 1", "is not for cpu"),
    ],
)
def test_a_package_that_does_not_fit(process, machine, modules, provider, label, why):
    process.on(machine)
    process.imports(modules)
    passed_over(provider, why, label)


def test_a_gpu_without_fp8(process):
    process.on("a100")
    process.imports([flash_attn.version_3()])
    call = replace(DECODE, dtype=torch.float8_e4m3fn, descales="qkv").build()
    assert "q is torch.float8_e4m3fn" in attn_hal.explain(call.callable, **call.arguments).refusals["flash_attn"][0]
    verify(call)


@pytest.fixture
def triton_on_a_gpu(process, monkeypatch):
    """The triton provider judges CPU calls as it would on a GPU."""
    pytest.importorskip("triton", minversion="3.4")
    from attn_hal.fallbacks.triton import TritonProvider, health, target

    gpu = target.Target("cuda", 80, 32, 108, 163 << 10)
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(target, "portable_target", lambda device: gpu)
    monkeypatch.setattr(target, "target_of", lambda device: gpu)
    monkeypatch.setattr(TritonProvider, "only_when_named", lambda self, device: None)
    monkeypatch.setattr(TritonProvider, "unavailable", lambda *_: health.obstacle.__wrapped__(torch.device("cuda", 0)))
    call = LATENT.build()
    assert attn_hal.explain(call.callable, **call.arguments).provider == "triton"
    return target


@pytest.mark.parametrize(("variable", "why"), [("CC", "needs a C compiler"), ("TRITON_CACHE_DIR", "cannot write")])
def test_triton_without_a_compiler_or_a_cache(triton_on_a_gpu, monkeypatch, variable, why):
    monkeypatch.setenv(variable, f"{__file__}/is-no-folder")
    passed_over("triton", why)


def test_triton_without_a_driver(triton_on_a_gpu, monkeypatch):
    monkeypatch.setattr(triton_on_a_gpu, "portable_target", Mock(side_effect=RuntimeError("0 active drivers")))
    passed_over("triton", "0 active drivers")


def test_a_gpu_with_too_little_shared_memory(triton_on_a_gpu, monkeypatch):
    small = replace(triton_on_a_gpu.target_of(None), shared_memory=16 << 10)
    monkeypatch.setattr(triton_on_a_gpu, "target_of", lambda device: small)
    passed_over("triton", "and the device has 16384")


def test_doctor_says_that_the_kernel_refused_amx(process):
    process.on("amx-refused")
    assert "the kernel refused" in CliRunner().invoke(app, ["doctor", "--device", "cpu"]).stdout


def test_a_device_override_reaches_the_adapters(process):
    process.on("mi250")
    process.imports([flash_mla.hygon()])
    process.set(DEVICE="DCU")
    call = LATENT.build()
    assert attn_hal.explain(call.callable, **call.arguments).provider == "flash_mla"


def test_our_own_functions_under_a_vendors_name_are_refused(process):
    process.on("h100")
    process.imports(
        [module("flash_mla", **{name: getattr(attn_hal.flash_mla, name) for name in attn_hal.flash_mla.__all__})]
    )
    passed_over("flash_mla", "attn_hal's own function")


@pytest.mark.parametrize("installed", [True, False])
def test_an_alias_is_seen_through_and_stays_in_place(process, installed):
    process.on("h100")
    if installed:
        process.install(
            {"flash_mla/__init__.py": "from flash_mla.real import *", "flash_mla/real.py": _SOUND_FLASH_MLA}
        )
    alias = module("flash_mla", __attn_hal_alias__=True)
    process.imports([alias])
    call = LATENT.build()
    assert (attn_hal.explain(call.callable, **call.arguments).provider == "flash_mla") == installed
    verify(call)
    assert sys.modules["flash_mla"] is alias


def test_importing_the_library_starts_nothing_that_a_fork_would_break():
    script = """
        import multiprocessing, sys, torch

        def forbidden(*args):
            raise SystemExit("the import asked about CUDA")

        originals = torch.cuda.is_available, torch.cuda.device_count, torch.cuda._lazy_init
        torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = forbidden
        import attn_hal, attn_hal.flash_attn, attn_hal.flash_mla, attn_hal.merge
        torch.cuda.is_available, torch.cuda.device_count, torch.cuda._lazy_init = originals
        assert attn_hal.detect.probe.cache_info().currsize == 0
        assert attn_hal.hal.registry.load.cache_info().currsize == 0
        assert not {"vllm", "sgl_kernel", "flash_attn", "flash_mla", "attn_hal.fallbacks.triton"} & sys.modules.keys()

        def serve():
            x = torch.ones(1, 1, 1, 64, device="cuda" if torch.cuda.is_available() else "cpu")
            assert attn_hal.flash_attn.flash_attn_with_kvcache(x, x, x).equal(x)

        child = multiprocessing.get_context("fork").Process(target=serve)
        child.start()
        child.join()
        sys.exit(child.exitcode)
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
