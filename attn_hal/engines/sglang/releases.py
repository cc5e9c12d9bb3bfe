"""Where SGLang 0.5 and SGLang 1 keep the things that the MLA backend needs."""

import importlib
from typing import Any

from torch import Tensor

from attn_hal.hal.errors import UnsupportedError


class Release:
    """One model runner's settings and latent cache. SGLang 1 is known by its per-layer router."""

    def __init__(self, runner: Any) -> None:
        self._pool = runner.token_to_kv_pool
        self._routed = hasattr(self._pool, "layer_router")
        self.speculation = runner.server_args
        if self._routed:
            context = importlib.import_module("sglang.srt.runtime_context")
            self._write_location = importlib.import_module("sglang.srt.mem_cache.memory_pool").KVWriteLoc
            self.speculation = context.get_spec()
            _refuse_other_addressing(runner, context.get_parallel())

    def cache(self, layer: Any) -> Tensor:
        """(slots, 1, latent + rope), in the cache's own dtype."""
        pool, index = self._pool, layer.layer_id
        cache: Tensor = pool.layer_router.read(index).key() if self._routed else pool.get_key_buffer(index)
        return cache

    def store(self, layer: Any, batch: Any, latents: Tensor) -> None:
        if self._routed:
            location = self._write_location.for_batch(batch)
            self._pool.layer_router.layer(layer.layer_id).store(layer, location, latents, None)
        else:
            self._pool.set_kv_buffer(layer, batch.out_cache_loc, latents, None)


def _refuse_other_addressing(runner: Any, parallel: Any) -> None:
    """Under these, a request's row of `req_to_token` is not where its keys lie on this rank."""
    options = {
        "--enable-unified-memory": runner.runner_ids.is_translating,
        "--dcp-size": parallel.dcp_enabled,
        "--attn-cp-size": parallel.attn_cp_size > 1,
    }
    for option, is_on in options.items():
        if is_on:
            raise UnsupportedError(f"attn_hal_mla does not support {option}: use --attention-backend fa3 with it")
