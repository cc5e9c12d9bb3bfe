"""Device markers, and the fixtures that run a test once for each provider and device."""

import dataclasses
import importlib.util
import os
import sys

import pytest
import torch

import attn_hal
from attn_hal.conformance import Logits, Merge, Topk
from attn_hal.detect import probe
from attn_hal.hal import registry
from attn_hal.hal.fastpath.extension import load as load_fastpath

OWN_PROVIDERS = ("torch", "native", "triton")
_DEVICE_MARKERS = {
    "gpu": ("needs a GPU that torch.cuda sees", torch.cuda.is_available),
    "amx": ("needs a CPU with usable AMX", lambda: probe(torch.device("cpu")).kind == "amx"),
}


@dataclasses.dataclass(frozen=True)
class Target:
    provider: str
    device: str

    def __str__(self):
        return f"{self.provider}-{self.device}"

    @property
    def interpreted(self):
        return self == Target("triton", "cpu")

    def promises(self, spec):
        """Whether refusing the call that this conformance spec describes would be a fault."""
        if isinstance(spec, Logits) and spec.fp4:
            return self.provider == "torch"
        if self.provider != "triton" or isinstance(spec, Merge | Logits | Topk):
            return self.provider in OWN_PROVIDERS
        return spec.dtype != torch.float32 and (spec.cache_dtype, spec.layout) != (torch.uint8, "unaligned")


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="NAME",
        help="fail, not skip, where this is missing: gpu, amx, shortcut, or a provider (repeatable)",
    )
    parser.addoption("--provider", action="append", default=[], help="test this vendor provider too (repeatable)")
    parser.addoption("--long", action="store_true", help="more generated calls; every case in Triton's interpreter")


def pytest_configure(config):
    if path := os.environ.get("ATTN_HAL_TEST_FASTPATH"):  # ci/sanitize's own build.
        spec = importlib.util.spec_from_file_location("attn_hal.hal.fastpath._extension", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    for name, (reason, _) in _DEVICE_MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {reason}")
    for name in config.getoption("--require"):
        if name not in (*_DEVICE_MARKERS, "shortcut", *registry.default_order()):
            raise pytest.UsageError(f"--require is {name!r}, expected gpu, amx, shortcut or a provider")


def missing(config, name, reason):
    """Skip the current test, unless this run requires what is missing."""
    if name in config.getoption("--require"):
        pytest.fail(f"{name} is required: {reason}", pytrace=False)
    pytest.skip(reason)


def pytest_runtest_setup(item):
    for name, (reason, present) in _DEVICE_MARKERS.items():
        if item.get_closest_marker(name) and not present():
            missing(item.config, name, reason)


def pytest_generate_tests(metafunc):
    vendors = metafunc.config.getoption("--provider")
    on_cpu = [Target(name, "cpu") for name in (*OWN_PROVIDERS, *vendors)]
    on_gpu = [Target(name, "cuda") for name in ("triton", "torch", *vendors)]
    own = [target for target in on_cpu + on_gpu if target.provider in OWN_PROVIDERS]
    choices = {
        "target": on_cpu + on_gpu,
        "own_target": own,
        "fast_target": [target for target in own if not target.interpreted],
        "gpu_target": [target for target in on_gpu if target.provider != "torch"],
    }
    for fixture in choices.keys() & metafunc.fixturenames:
        targets = [
            pytest.param(target, id=str(target), marks=[pytest.mark.gpu] * (target.device == "cuda"))
            for target in choices[fixture]
        ]
        metafunc.parametrize(fixture, targets, indirect=True)


def _in_force(request):
    target = request.param
    provider = registry.load(target.provider)
    # Ours load anywhere, so a failure here is a fault and not a missing package.
    assert not (isinstance(provider, str) and target.provider in OWN_PROVIDERS), provider
    obstacle = (
        provider if isinstance(provider, str) else provider.unavailable(torch.empty(0, device=target.device).device)
    )
    if obstacle:
        missing(request.config, target.provider, f"{target}: {obstacle}")
    with attn_hal.use(target.provider):
        yield target


@pytest.fixture
def target(request):
    """Each provider on each device, as the only one allowed. triton-cpu is Triton's interpreter: keep shapes small."""
    yield from _in_force(request)


@pytest.fixture
def own_target(request):
    """As `target`, without vendor providers."""
    yield from _in_force(request)


@pytest.fixture
def fast_target(request):
    """As `own_target`, without the interpreter."""
    yield from _in_force(request)


@pytest.fixture
def gpu_target(request):
    """Each provider whose kernels can be captured in a CUDA graph."""
    yield from _in_force(request)


@pytest.fixture
def extension(pytestconfig):
    """The C++ extension for repeated calls."""
    if isinstance(loaded := load_fastpath(), str):
        missing(pytestconfig, "shortcut", f"the fast path is off: {loaded}")
    return loaded


@pytest.fixture
def set_threads():
    """Sets torch's thread count for this test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
