"""The former home of `attn_hal.engines.sglang.mla_backend`."""

from attn_hal.engines.sglang.layers import has_scale
from attn_hal.engines.sglang.mla_backend import MlaBackend, MlaDraftSteps

__all__ = ["MlaBackend", "MlaDraftSteps", "has_scale"]
