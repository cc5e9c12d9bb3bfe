"""The former home of `attn_hal.engines.transformers.attention`."""

from attn_hal.engines.transformers.attention import attend

__all__ = ["attend"]
