"""The former home of `attn_hal.engines.dropin.rebind`."""

from attn_hal.engines.dropin.rebind import rebind_in_sglang

__all__ = ["rebind_in_sglang"]
