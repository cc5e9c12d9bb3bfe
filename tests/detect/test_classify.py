"""Every machine is a row: its raw facts, and what the probe must make of them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from attn_hal.detect import facts, probe, visible_devices
from attn_hal.detect.classify import classify
from attn_hal.detect.facts import Facts
from tests.machines import AMX, AVX512, MACHINES, hip, nvidia

OCP, FNUZ = (torch.float8_e4m3fn, torch.float8_e5m2), (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)

# facts, then kind, arch, family, KiB of shared memory, warp size and FP8 types
ROWS = {
    "t4": (nvidia("T4", 7, 5), "cuda", "sm_75", "sm70", 64, 32, ()),
    "a100": (MACHINES["a100"], "cuda", "sm_80", "sm80", 163, 32, ()),
    "a10": (nvidia("A10", 8, 6), "cuda", "sm_86", "sm80", 99, 32, ()),
    "l4": (nvidia("L4", 8, 9), "cuda", "sm_89", "sm80", 99, 32, OCP),
    "h100": (MACHINES["h100"], "cuda", "sm_90", "sm90", 227, 32, OCP),
    "b200": (MACHINES["b200"], "cuda", "sm_100", "sm100", 227, 32, OCP),
    "b300": (nvidia("B300", 10, 3), "cuda", "sm_103", "sm100", 227, 32, OCP),
    "rtx5090": (MACHINES["rtx5090"], "cuda", "sm_120", "sm120", 99, 32, OCP),
    "torch-knows-best": (nvidia("H20", 9, 0, shared_memory=101376), "cuda", "sm_90", "sm90", 99, 32, OCP),
    "unknown-chip": (nvidia("X", 14, 0), "cuda", "sm_140", "sm140", 48, 32, OCP),
    "nvidia-beside-a-dtk": (nvidia("H100", 9, 0, has_dtk=True), "cuda", "sm_90", "sm90", 227, 32, OCP),
    "mi250-claims-9.0": (MACHINES["mi250"], "rocm", "gfx90a", "rocm", 64, 64, ()),
    "mi300": (MACHINES["mi300"], "rocm", "gfx942", "rocm", 64, 64, FNUZ),
    "mi300-beside-a-dtk": (replace(MACHINES["mi300"], has_dtk=True), "rocm", "gfx942", "rocm", 64, 64, FNUZ),
    "mi355": (hip("AMD MI355X", "gfx950", 9, 5, shared_memory=163840), "rocm", "gfx950", "rocm", 160, 64, OCP),
    "radeon": (hip("Radeon RX 7900", "gfx1100", 11, 0), "rocm", "gfx1100", "rocm", 64, 32, ()),
    "dcu": (MACHINES["dcu"], "dcu", "gfx936", "dcu", 64, 64, ()),
    **{
        f"dcu-{arch}": (hip("K100", f"{arch}:xnack-", 9, 2), "dcu", arch, "dcu", 64, 64, ())
        for arch in ("gfx926", "gfx928", "gfx92a", "gfx938", "gfx946")
    },
    "dcu-by-torch": (hip("Z100", "gfx906", 9, 0, torch_version="2.4.1+das.opt2"), "dcu", "gfx906", "dcu", 64, 64, ()),
    "dcu-by-toolkit": (hip("Z100", "gfx906", 9, 0, has_dtk=True), "dcu", "gfx906", "dcu", 64, 64, ()),
    "xpu": (MACHINES["xpu"], "xpu", "xe", "xpu", 64, 32, ()),
    "amx": (MACHINES["amx"], "amx", "amx", "amx", 0, 0, ()),
    "amx-refused": (MACHINES["amx-refused"], "cpu", "avx512", "cpu", 0, 0, ()),
    "avx512": (Facts("cpu", cpu_flags=AVX512), "cpu", "avx512", "cpu", 0, 0, ()),
    "avx2": (MACHINES["cpu"], "cpu", "avx2", "cpu", 0, 0, ()),
    "arm": (Facts("cpu", "aarch64", 8), "cpu", "generic", "cpu", 0, 0, ()),
    "mps": (Facts("mps"), "mps", "generic", "mps", 0, 0, ()),
}


@pytest.mark.parametrize("name", ROWS)
def test_machine(name):
    info = classify(ROWS[name][0])
    found = info.kind, info.arch, info.family, info.shared_memory // 1024, info.warp_size, info.fp8_dtypes
    assert found == ROWS[name][1:]
    assert (info.capability is not None) == (info.kind == "cuda")
    assert info.cores >= 1


@pytest.mark.parametrize(
    ("machine", "override", "kind", "noted"),
    [
        ("mi250", "dcu", "dcu", True),
        ("dcu", "rocm", "rocm", True),
        ("dcu", "dcu", "dcu", False),
        ("amx", "cpu", "cpu", True),
        ("cpu", "dcu", "cpu", False),
        ("h100", "cpu", "cuda", False),
        ("cpu", "amx", "cpu", True),
    ],
)
def test_an_override_corrects_only_devices_that_could_be_of_that_kind(machine, override, kind, noted):
    info = classify(MACHINES[machine], override)
    assert (info.kind, any("ATTN_HAL_DEVICE" in note for note in info.notes)) == (kind, noted)


def test_the_facts_are_those_of_the_device_asked_about(monkeypatch):
    cards = [
        SimpleNamespace(name="A100", major=8, minor=0, multi_processor_count=108),  # as torch 2.4 reports it
        SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=232448),
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6,MIG-41b3359c")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    monkeypatch.setattr(torch.version, "hip", None)
    found = [classify(facts.gather(torch.device("cuda", index))) for index in (1, 0)]
    assert [(info.arch, info.cores, info.shared_memory) for info in found] == [
        ("sm_90", 132, 232448),
        ("sm_80", 108, 166912),
    ]


@pytest.mark.parametrize("granted", [True, False])
def test_amx_needs_the_kernels_permission(monkeypatch, tmp_path, granted):
    cpuinfo = tmp_path / "cpuinfo"
    cpuinfo.write_text(f"processor\t: 0\nmodel name\t: Xeon 8592+\nflags\t\t: {' '.join(AMX)}\n\nprocessor\t: 1\n")
    monkeypatch.setattr(facts, "_CPUINFO", cpuinfo)
    monkeypatch.setattr(facts, "_request_amx", lambda: granted)
    info = classify(facts.gather(torch.device("cpu")))
    assert (info.name, info.kind, bool(info.notes)) == ("Xeon 8592+", "amx" if granted else "cpu", not granted)


def test_a_system_without_cpuinfo(monkeypatch, tmp_path):
    monkeypatch.setattr(facts, "_CPUINFO", tmp_path / "absent")
    assert classify(facts.gather(torch.device("cpu"))).arch == "generic"


def test_this_machine():
    assert visible_devices()[-1] == torch.device("cpu")
    assert probe(torch.device("cpu")).kind in ("cpu", "amx")


@pytest.mark.gpu
def test_this_gpu():
    info, properties = probe(torch.device("cuda", 0)), torch.cuda.get_device_properties(0)
    assert (info.name, info.cores) == (properties.name, properties.multi_processor_count)
    assert info.shared_memory >= 64 * 1024


@pytest.mark.parametrize("device_type", ["npu", "musa"])
def test_a_device_that_a_package_adds_to_torch(monkeypatch, device_type):
    backend = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, get_device_name="chip {}".format)
    monkeypatch.setattr(torch, device_type, backend, raising=False)
    # torch spells such a device only once the package has registered it.
    monkeypatch.setattr(torch, "device", lambda kind, index=None: SimpleNamespace(type=kind, index=index))
    found = [classify(facts.gather(device)) for device in visible_devices() if device.type == device_type]
    assert [(info.kind, info.name) for info in found] == [(device_type, "chip 0"), (device_type, "chip 1")]
