"""The former home of `attn_hal.engines.dropin.after_import`."""

from attn_hal.engines.dropin.after_import import after_import, spec_from_others

__all__ = ["after_import", "spec_from_others"]
