"""Everything that the probe reads from the machine. It draws no conclusions."""

import contextlib
import ctypes
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

_CPUINFO = Path("/proc/cpuinfo")
_ADDED_BY_PACKAGES = ("npu", "musa")  # torch_npu (Ascend) and torch_musa
_DTK = Path("/opt/dtk")
# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) on x86-64 Linux.
_REQUEST_TILES = (158, 0x1023, 18)


@dataclass(frozen=True)
class Facts:
    """What torch and the operating system say about one device. Zero or empty means that they did not say."""

    device_type: str
    name: str = ""
    cores: int = 0
    torch_version: str = ""
    hip_version: str | None = None
    has_dtk: bool = False
    capability: tuple[int, int] = (0, 0)
    gcn_arch: str = ""
    shared_memory: int = 0
    warp_size: int = 0
    cpu_flags: frozenset[str] = frozenset()
    amx_permitted: bool = False


def gather(device: torch.device) -> Facts:
    """Ask torch about this very device, since the visible-device variables may hold UUIDs or reorder the cards."""
    if device.type == "cuda":
        return _cuda_or_hip(device)
    if device.type == "xpu":
        return _xpu(device)
    if device.type in _ADDED_BY_PACKAGES:
        return Facts(device.type, getattr(torch, device.type).get_device_name(device.index))
    return _cpu() if device.type == "cpu" else Facts(device.type)


def visible_devices() -> list[torch.device]:
    """Every accelerator that torch can use, then the CPU."""
    found: list[torch.device] = []
    for device_type in ("cuda", "xpu", *_ADDED_BY_PACKAGES):
        backend = getattr(torch, device_type, None)
        if backend is not None and backend.is_available():
            found += [torch.device(device_type, index) for index in range(backend.device_count())]
    if torch.backends.mps.is_available():
        found.append(torch.device("mps", 0))
    return [*found, torch.device("cpu")]


def _cuda_or_hip(device: torch.device) -> Facts:
    properties = torch.cuda.get_device_properties(device)
    opt_in = getattr(properties, "shared_memory_per_block_optin", 0)
    return Facts(
        "cuda",
        properties.name,
        properties.multi_processor_count,
        torch_version=str(torch.__version__),
        hip_version=torch.version.hip,
        has_dtk=_DTK.is_dir(),
        capability=(properties.major, properties.minor),
        gcn_arch=getattr(properties, "gcnArchName", ""),
        shared_memory=opt_in or (getattr(properties, "shared_memory_per_block", 0) if torch.version.hip else 0),
        warp_size=getattr(properties, "warp_size", 0),
    )


def _xpu(device: torch.device) -> Facts:
    properties = torch.xpu.get_device_properties(device)
    return Facts(
        "xpu",
        properties.name,
        getattr(properties, "gpu_subslice_count", 0),
        shared_memory=getattr(properties, "local_mem_size", 0),
        warp_size=max(getattr(properties, "sub_group_sizes", ()), default=0),
    )


def _cpu() -> Facts:
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError), _CPUINFO.open(errors="replace") as lines:
        for line in lines:
            if not line.strip():
                break  # The first core speaks for all.
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    flags = frozenset(fields.get("flags", "").split())
    return Facts(
        "cpu",
        fields.get("model name") or platform.machine(),
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        cpu_flags=flags,
        amx_permitted="amx_tile" in flags and _request_amx(),
    )


def _request_amx() -> bool:
    """Linux kills a process that touches a tile register without having asked."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILES)) == 0)
