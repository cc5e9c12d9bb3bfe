"""vLLM's plug-in. It only names the backends, which are imported when they are chosen."""

import functools
import os
from typing import Any

_ATTENTION, _MLA, _PREFILL = (f"{__name__}.{name}" for name in ("attention.Backend", "mla.Backend", "mla.Prefill"))


def register() -> None:
    """vLLM runs every plug-in that it finds, so nothing changes until a backend of ours is asked for."""
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if "ATTN_HAL" in AttentionBackendEnum.__members__:
        return
    register_backend("ATTN_HAL", _ATTENTION)
    register_backend("ATTN_HAL_MLA", _MLA)
    register_mla_prefill_backend("ATTN_HAL", _PREFILL)
    for member in (AttentionBackendEnum.ATTN_HAL, AttentionBackendEnum.ATTN_HAL_MLA, MLAPrefillBackendEnum.ATTN_HAL):
        # A spawned worker unpickles its configuration before it loads any plug-in.
        member.__reduce_ex__ = functools.partial(_pickled, member)
    # The CPU platform ignores the choice of a backend, so there ours take the place of its own.
    if "attn_hal" in os.environ.get("VLLM_PLUGINS", "").split(","):
        register_backend(AttentionBackendEnum.CPU_ATTN, _ATTENTION)
        for name in ("CPU_MLA", "AMX_MLA"):
            register_backend(AttentionBackendEnum[name], _MLA)
        for name in ("CPU", "ZEN_CPU"):
            register_mla_prefill_backend(MLAPrefillBackendEnum[name], _PREFILL)


def _pickled(member: Any, protocol: int) -> tuple[Any, ...]:
    return _registered, (type(member), member.name)


def _registered(backends: Any, name: str) -> Any:
    register()
    return backends[name]
