"""The former home of `attn_hal.engines.sglang.mla_layout`."""

from attn_hal.engines.sglang.mla_layout import Layout, LayoutBuilder, Sequences, offsets_of

__all__ = ["Layout", "LayoutBuilder", "Sequences", "offsets_of"]
