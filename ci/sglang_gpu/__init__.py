"""Whole SGLang engines on a GPU, with graphs on: `python -m ci.sglang_gpu`. See docs/sglang.md."""
