"""The former home of `attn_hal.engines.install` and `.dropin`. Older installations name it in their entry point."""

from attn_hal.engines.install import install, python_path_that_installs, sglang_plugin

__all__ = ["install", "python_path_that_installs", "sglang_plugin"]
