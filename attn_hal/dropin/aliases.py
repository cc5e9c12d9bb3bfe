"""The former home of `attn_hal.engines.dropin.aliases`."""

from attn_hal.engines.dropin.aliases import install

__all__ = ["install"]
