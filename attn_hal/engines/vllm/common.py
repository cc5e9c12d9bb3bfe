"""What vLLM's options mean to both backends."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform

from attn_hal.hal.policy import use

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
PLAIN_CACHES = ["auto", "float16", "bfloat16"]


def fp8_type(kv_cache_dtype: str, supported: list[str]) -> torch.dtype | None:
    """What a cache's bytes hold. The CPU platform asks no backend what it supports, so this refuses the rest."""
    if kv_cache_dtype not in supported:
        raise NotImplementedError(f"kv_cache_dtype is {kv_cache_dtype!r}, expected one of: {', '.join(supported)}")
    if kv_cache_dtype in PLAIN_CACHES:
        return None
    return torch.float8_e5m2 if kv_cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()


def mode() -> AbstractContextManager[Any]:
    return use(batch_invariant=True) if envs.VLLM_BATCH_INVARIANT else nullcontext()


def num_splits() -> int:
    """With 1, a token has the same bits whether it is decoded or prefilled."""
    return int(envs.VLLM_BATCH_INVARIANT)
