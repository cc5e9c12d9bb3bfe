"""The public name of `attn_hal.engines.transformers`. The modules here keep the names of release 0.1.0."""

from attn_hal.engines.transformers import register

__all__ = ["register"]
