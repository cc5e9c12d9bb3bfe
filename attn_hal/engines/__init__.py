"""What puts attn_hal under an engine: `install()` with its aliases, and the code for SGLang, vLLM and transformers."""
