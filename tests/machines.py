"""Machines that we don't have, as the raw facts that they report, and fixtures that let CPU tensors live on them."""

import sys

import pytest

from attn_hal import detect
from attn_hal.adapters import packages
from attn_hal.detect.facts import Facts
from attn_hal.dialects import real_builds
from attn_hal.hal import policy, profile, registry, resolver
from attn_hal.hal.settings import VARIABLES, settings

AVX2 = frozenset({"avx2", "fma"})
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
AMX = AVX512 | {"avx512_bf16", "amx_tile", "amx_bf16"}
_VENDORS = {"flash_mla", "vllm", "sgl_kernel", "sgl_fa3", "flash_attn", "flash_attn_3", "flash_attn_interface"}
_VENDORS |= {"intel_extension_for_pytorch", "flashinfer", "aiter", "vllm_xpu_kernels", "deep_gemm", "sglang"}


def nvidia(name, *capability, **facts):
    return Facts("cuda", name, 100, torch_version="2.9.1+cu128", capability=capability, gcn_arch=name, **facts)


def hip(name, arch, *capability, torch_version="2.9.1+rocm6.4", **facts):
    return Facts("cuda", name, 100, torch_version, "6.4.43482", capability=capability, gcn_arch=arch, **facts)


MACHINES = {
    "a100": nvidia("NVIDIA A100", 8, 0),
    "h100": nvidia("NVIDIA H100", 9, 0),
    "b200": nvidia("NVIDIA B200", 10, 0),
    "thor": nvidia("NVIDIA Thor", 11, 0),
    "rtx5090": nvidia("NVIDIA GeForce RTX 5090", 12, 0),
    "mi250": hip("AMD Instinct MI250X", "gfx90a:sramecc+:xnack-", 9, 0),
    "mi300": hip("AMD Instinct MI300X", "gfx942:sramecc+:xnack-", 9, 4),
    "dcu": hip("BW", "gfx936:sramecc+:xnack-", 9, 3, torch_version="2.5.1+das.opt1.dtk25041"),
    "xpu": Facts("xpu", "Intel(R) Data Center GPU Max 1550", 64),
    "amx": Facts("cpu", "Xeon", 2, cpu_flags=AMX, amx_permitted=True),
    "amx-refused": Facts("cpu", "Xeon", 2, cpu_flags=AMX),
    "cpu": Facts("cpu", "EPYC", 2, cpu_flags=AVX2),
}


def forget():
    """Drop all that the library has learnt of its process, as if it had just been imported."""
    caches = settings, detect.probe, packages._load, policy._policy, profile.read, profile.of_device, real_builds._open
    for cache in (*caches, registry.load, registry.default_order, registry._plug_ins):
        cache.cache_clear()
    default = policy.current.get()
    for remembered in (default.choices, default.layers, default.fastpath, resolver._warned_devices):
        remembered.clear()


def _vendor_modules():
    return [name for name in sys.modules if name.partition(".")[0] in _VENDORS]


class Process:
    """Changes what the library finds, until the test ends."""

    def __init__(self, monkeypatch, folder):
        self._monkeypatch, self.folder = monkeypatch, folder

    def on(self, machine):
        self._monkeypatch.setattr(detect.facts, "gather", lambda device: MACHINES[machine])
        forget()

    def set(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(f"ATTN_HAL_{name}", value)
        forget()

    def imports(self, modules):
        """Put modules in place as if the program had imported them."""
        for module in modules:
            self._monkeypatch.setitem(sys.modules, module.__name__, module)
        forget()

    def install(self, files, name=None, version="1.0", requires=(), entry_points=()):
        """Write a package, and with `name` its metadata, to a folder on the path."""
        if name:
            info = f"{name.replace('-', '_')}-{version}.dist-info"
            lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
            files = files | {
                f"{info}/METADATA": "\n".join([*lines, *(f"Requires-Dist: {need}" for need in requires)]),
                f"{info}/entry_points.txt": "\n".join(["[attn_hal.providers]", *entry_points]),
            }
        for relative, content in files.items():
            path = self.folder / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        self._monkeypatch.syspath_prepend(self.folder)
        forget()


@pytest.fixture
def process(monkeypatch, tmp_path):
    """A library that has made no call yet, with no setting, and with no vendor package that the test did not add."""
    with monkeypatch.context() as patch:
        for name in VARIABLES:
            patch.delenv(name, raising=False)
        imported = {name: sys.modules.pop(name) for name in _vendor_modules()}
        find_spec, folder = packages.importlib.util.find_spec, tmp_path / "site"

        def only_ours(name, *args):
            spec = find_spec(name, *args)
            return None if name in _VENDORS and str(folder) not in str(spec) else spec

        patch.setattr(packages.importlib.util, "find_spec", only_ours)
        forget()
        yield Process(patch, folder)
    written = [
        name
        for name, module in sys.modules.items()
        if str(folder) in str(getattr(module, "__dict__", {}).get("__file__"))
    ]
    for name in {*written, *_vendor_modules()}:
        del sys.modules[name]
    sys.modules.update(imported)
    packages._behind_aliases.clear()
    forget()
