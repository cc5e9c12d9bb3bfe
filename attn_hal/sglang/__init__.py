"""The former name of `attn_hal.engines.sglang`. Its modules here only pass names on."""
