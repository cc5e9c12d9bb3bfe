"""The former home of `attn_hal.engines.dropin.vendor_spellings`."""

from attn_hal.engines.dropin.vendor_spellings import get_mla_decoding_metadata

__all__ = ["get_mla_decoding_metadata"]
