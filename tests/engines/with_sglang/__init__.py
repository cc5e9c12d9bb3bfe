"""These need SGLang installed, and skip without it. `python ci/sglang_engines.py` sets that up and runs them."""
