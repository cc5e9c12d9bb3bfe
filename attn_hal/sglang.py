"""The former name of `attn_hal.engines.sglang`."""

from attn_hal.engines.sglang import __path__  # noqa: F401
