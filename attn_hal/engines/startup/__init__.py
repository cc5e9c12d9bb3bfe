"""The folder that `attn-hal run` puts on `PYTHONPATH`. Whatever is added here becomes a top-level module there."""
