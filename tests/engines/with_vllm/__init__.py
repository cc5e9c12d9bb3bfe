"""These need vLLM: `python -m ci.vllm_engine` makes an environment for them."""
