"""The former home of `attn_hal.engines.sglang.releases`."""

from types import SimpleNamespace
from typing import Any

from attn_hal.engines.sglang.releases import LatentPool, option, refuse_other_addressing


class Release(LatentPool):
    """One model runner's latent cache, and its options for speculation."""

    def __init__(self, runner: Any) -> None:
        refuse_other_addressing(runner)
        super().__init__(runner.token_to_kv_pool)
        names = [name for name in dir(runner.server_args) if name.startswith("speculative_")]
        self.speculation = SimpleNamespace(**{name: option(runner, "spec", name) for name in names})
