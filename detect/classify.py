"""From raw facts to a verdict, with no look at the machine."""

import dataclasses

import torch

from attn_hal.detect.device import DeviceInfo
from attn_hal.detect.facts import Facts

_KIB = 1024
_OCP_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FNUZ_FP8 = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Whole names only: gfx946 is Hygon's, and no relative of gfx942.
_DCU_ARCHS = frozenset({"gfx926", "gfx928", "gfx92a", "gfx936", "gfx938", "gfx946"})
_ROCM_FP8 = dict.fromkeys(("gfx940", "gfx941", "gfx942"), _FNUZ_FP8) | dict.fromkeys(
    ("gfx950", "gfx1200", "gfx1201"), _OCP_FP8
)
# KiB that a block may opt in to, for a torch too old to report it. Anything unlisted gets the 48 that all have.
_NVIDIA_SHARED = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99, (9, 0): 227}
_NVIDIA_SHARED |= {(10, 0): 227, (10, 3): 227, (11, 0): 227, (12, 0): 99, (12, 1): 99}
_AMX_FLAGS = frozenset({"amx_tile", "amx_bf16"})
_AVX512_FLAGS = frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl"})
_AVX2_FLAGS = frozenset({"avx2", "fma"})
_KINDS_BY_DEVICE_TYPE = {"cuda": ("cuda", "rocm", "dcu"), "cpu": ("amx", "cpu")}


def classify(facts: Facts, override: str | None = None) -> DeviceInfo:
    """`override` corrects the kind of those devices that could be of that kind: `dcu` leaves the CPU alone."""
    kind = _kind(facts)
    if override is None or override == kind or override not in _KINDS_BY_DEVICE_TYPE.get(facts.device_type, ()):
        return _describe(facts, kind)
    if override == "amx":
        note = "ATTN_HAL_DEVICE=amx is ignored: AMX instructions would end the process here"
    else:
        kind, note = override, f"ATTN_HAL_DEVICE={override} overrides the probe, which said {kind}"
    info = _describe(facts, kind)
    return dataclasses.replace(info, notes=(*info.notes, note))


def _gfx(facts: Facts) -> str:
    """The architecture without its feature suffixes, as in gfx90a:sramecc+:xnack-."""
    return facts.gcn_arch.partition(":")[0].lower()


def _kind(facts: Facts) -> str:
    if facts.device_type == "cpu":
        return "amx" if facts.cpu_flags >= _AMX_FLAGS and facts.amx_permitted else "cpu"
    if facts.device_type != "cuda":
        return facts.device_type
    # The vendor comes first, since gfx90a reports capability (9, 0) through torch.cuda.
    if not facts.hip_version and not _gfx(facts).startswith("gfx"):
        return "cuda"
    hygon_torch = any(mark in facts.torch_version.lower() for mark in ("das", "dtk"))
    # A toolkit on disk says nothing against a card that names itself as AMD's.
    hygon_toolkit = facts.has_dtk and not any(mark in facts.name for mark in ("AMD", "Radeon", "Instinct"))
    return "dcu" if _gfx(facts) in _DCU_ARCHS or hygon_torch or hygon_toolkit else "rocm"


def _describe(facts: Facts, kind: str) -> DeviceInfo:
    name, cores = facts.name or kind, facts.cores or 1
    if kind == "cuda":
        major, minor = facts.capability
        shared = facts.shared_memory or _NVIDIA_SHARED.get(facts.capability, 48) * _KIB
        fp8 = _OCP_FP8 if facts.capability >= (8, 9) else ()
        return DeviceInfo(kind, name, f"sm_{major}{minor}", cores, shared, 32, fp8, facts.capability)
    if kind in ("rocm", "dcu"):
        arch = _gfx(facts) if _gfx(facts).startswith("gfx") else "unknown"
        wave = facts.warp_size or (32 if arch.startswith("gfx1") else 64)
        return DeviceInfo(kind, name, arch, cores, facts.shared_memory or 64 * _KIB, wave, _ROCM_FP8.get(arch, ()))
    if kind == "xpu":
        return DeviceInfo(kind, name, "xe", cores, facts.shared_memory or 64 * _KIB, facts.warp_size or 32)
    if kind == "amx":
        return DeviceInfo(kind, name, "amx", cores)
    flags = facts.cpu_flags
    arch = "avx512" if flags >= _AVX512_FLAGS else "avx2" if flags >= _AVX2_FLAGS else "generic"
    refused = flags >= _AMX_FLAGS and not facts.amx_permitted
    notes = ("the CPU has AMX, but the kernel refused its use (arch_prctl; Linux 5.16 or later grants it)",) * refused
    return DeviceInfo(kind, name, arch, cores, notes=notes)
