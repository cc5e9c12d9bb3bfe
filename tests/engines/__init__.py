"""Tests of the drop-in: aliases, `attn-hal run`, ranks, and SGLang itself."""
