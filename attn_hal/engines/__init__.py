"""What puts attn_hal under an engine: `install()` with its aliases, SGLang's hooks and backend, and transformers."""
