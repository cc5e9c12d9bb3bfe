"""Where SGLang's releases keep the things that the MLA backend needs. Each is found by looking, not by version."""

import functools
import importlib
import sys
from typing import Any

from torch import Tensor

from attn_hal.hal.errors import UnsupportedError


def option(runner: Any, group: str, name: str) -> Any:
    """A server option's final value, or None in a release without it.

    Later releases leave `server_args` as the user typed them, and publish the values in groups: "exec.deterministic".
    """
    typed = getattr(runner.server_args, name, None)
    context = sys.modules.get("sglang.srt.runtime_context")
    if context is None or not hasattr(context, "get_exec"):
        return typed
    first, *rest = group.split(".")
    return getattr(functools.reduce(getattr, rest, getattr(context, f"get_{first}")()), name, typed)


def is_deterministic(runner: Any) -> bool:
    return bool(option(runner, "exec.deterministic", "enable_deterministic_inference"))


def refuse_other_addressing(runner: Any) -> None:
    """Under these, a request's row of `req_to_token` is not where its keys lie on this rank."""
    options = {
        "--enable-unified-memory": option(runner, "memory", "enable_unified_memory"),
        "--dcp-size": option(runner, "parallel", "dcp_enabled") or getattr(runner.server_args, "dcp_size", 1) > 1,
        "--attn-cp-size": (option(runner, "parallel", "attn_cp_size") or 1) > 1,
        "a sliding-window pool": getattr(runner.token_to_kv_pool, "swa_layer_nums", 0) > 0,
    }
    for flag, is_on in options.items():
        if is_on:
            raise UnsupportedError(f"attn_hal_mla does not support {flag}: use --attention-backend fa3 with it")


class LatentPool:
    """One model runner's latent cache."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._routed = pool, hasattr(pool, "layer_router")
        location = getattr(importlib.import_module("sglang.srt.mem_cache.memory_pool"), "KVWriteLoc", None)
        self._location_of = getattr(location, "for_batch", lambda batch: batch.out_cache_loc)

    def cache(self, layer: Any) -> Tensor:
        """(slots, 1, latent + rope), in the cache's own dtype."""
        pool, index = self._pool, layer.layer_id
        cache: Tensor = pool.layer_router.read(index).key() if self._routed else pool.get_key_buffer(index)
        return cache

    def store(self, layer: Any, batch: Any, latents: Tensor) -> None:
        if self._routed:
            self._pool.layer_router.layer(layer.layer_id).store(layer, self._location_of(batch), latents, None)
        else:
            self._pool.set_kv_buffer(layer, self._location_of(batch), latents, None)
