import pytest

from attn_hal.bench import Rates, inputs, runner


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """A cache of 64 KiB and given rates: these tests are about the bookkeeping, and assert no speed."""
    for module in (inputs, runner):
        monkeypatch.setattr(module, "last_level_cache_bytes", lambda device: 1 << 16)
    monkeypatch.setattr("attn_hal.cli.bench.measure_rates", lambda device: Rates(10, 1))
