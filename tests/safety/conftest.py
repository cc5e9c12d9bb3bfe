import pytest

from attn_hal.hal import policy
from attn_hal.hal.settings import settings


@pytest.fixture
def live_check(monkeypatch):
    """ATTN_HAL_CHECK=1 as in a new process: no choice made before or during the test is remembered past it."""

    def forget():
        settings.cache_clear()
        policy._policy.cache_clear()

    monkeypatch.setenv("ATTN_HAL_CHECK", "1")
    forget()
    with policy.in_force(policy.Policy(policy.current.get().names)):
        yield
    forget()
