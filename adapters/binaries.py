"""Reads which GPUs a shared library holds code for. Launching on any other ends the process, so we look first."""

import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from attn_hal.detect import DeviceInfo

_FATBIN_MAGIC = 0xBA55ED50
_PTX_ENTRY = 1
_ARCH_SPECIFIC = 1 << 20  # sm_90a, which runs on no other chip
_HIP_TARGET = re.compile(rb"amdgcn-amd-amdhsa-+(gfx[0-9a-f]+(?:-[0-9]+)?(?:-generic)?)")


def _sections(library: mmap.mmap) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and end of each section of a 64-bit little-endian ELF file."""
    if library[:6] != b"\x7fELF\x02\x01":
        return
    table, step, count, names = struct.unpack_from("<Q10xHHH", library, 0x28)
    headers = [struct.unpack_from("<I20xQQ", library, table + index * step) for index in range(count)]
    for name, start, size in headers:
        at = headers[names][1] + name
        yield library[at : library.find(b"\0", at)], start, start + size


def _cuda_targets(library: mmap.mmap, at: int, end: int) -> Iterator[str]:
    """The section is a run of fat binaries, each a header and then one entry for each target."""
    while 0 <= at < end:
        _, _, header, size = struct.unpack_from("<IHHQ", library, at)
        entry, at = at + header, at + header + size
        while entry < at:
            kind, entry_header, payload, arch, flags = struct.unpack_from("<H2xIQ12xI8xQ", library, entry)
            yield f"{'compute' if kind == _PTX_ENTRY else 'sm'}_{arch}{'a' * bool(flags & _ARCH_SPECIFIC)}"
            entry += max(entry_header + payload, 1)
        at = library.find(struct.pack("<I", _FATBIN_MAGIC), max(at, entry + (header == 0)), end)


def targets(path: Path) -> set[str]:
    """Such as sm_90a, compute_80 (PTX) or gfx942. Empty where the file doesn't say, or can't be understood."""
    found: set[str] = set()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
            for name, start, end in _sections(library):
                if name == b".nv_fatbin":
                    first = library.find(struct.pack("<I", _FATBIN_MAGIC), start, end)
                    found.update(_cuda_targets(library, first, end))
                elif name == b".hip_fatbin" and library[start : start + 4] != b"CCOB":  # That one is compressed.
                    found.update(target.decode() for target in _HIP_TARGET.findall(library, start, end))
    except (OSError, ValueError, IndexError, struct.error):
        return set()
    return found


def runs_on(target: str, device: DeviceInfo) -> bool:
    nvidia = re.fullmatch(r"(sm|compute)_(\d+)(\d)(a?)", target)
    if nvidia is None or device.capability is None:
        return target == device.arch or (target.endswith("-generic") and device.capability is None)
    built = int(nvidia[2]), int(nvidia[3])
    if nvidia[4]:
        return built == device.capability
    return built <= device.capability and (nvidia[1] == "compute" or built[0] == device.capability[0])


def architecture_mismatch(libraries: Sequence[Path], device: DeviceInfo) -> str | None:
    """Why none of these libraries can run on the device, if they name their targets."""
    built = {target for library in libraries for target in targets(library)}
    if not built or device.arch == "unknown" or any(runs_on(target, device) for target in built):
        return None
    return f"{libraries[0].name} was built for {', '.join(sorted(built))}, and this device is {device.arch}"
