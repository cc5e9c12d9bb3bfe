"""The public name of `attn_hal.engines.transformers`."""

from attn_hal.engines.transformers import __path__, register  # noqa: F401

__all__ = ["register"]
