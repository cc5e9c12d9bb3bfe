"""Runs in every process of a job. It makes up for the packages that were left out, and notes what attn_hal compiles."""

import os
import pkgutil
import time

from attn_hal.engines.dropin.after_import import after_import
from tests.engines.with_sglang.absent_packages import make_inert

_FOLDER = os.environ.get("JOB_FOLDER", "")


def _note_compiles(triton):
    compile_source = triton.compile

    def noted(source, *args, **kwargs):
        kernel = compile_source(source, *args, **kwargs)
        if source.fn.__module__.startswith("attn_hal."):
            with open(f"{_FOLDER}/compiles", "a") as file:
                print(time.time(), kernel.name, kernel.hash, file=file)
        return kernel

    triton.compile = noted


def _only_our_models(*args, every=pkgutil.iter_modules, **kwargs):
    """SGLang imports each of its hundreds of models as it starts."""
    ours = {f"sglang.srt.models.{name}" for name in ("llama", "deepseek_v2", "gemma2", "granite")}
    return (m for m in every(*args, **kwargs) if m.name in ours or not m.name.startswith("sglang.srt.models."))


pkgutil.iter_modules = _only_our_models
make_inert(*(name + rest for name in ("IPython", "soundfile", "torchao", "xgrammar") for rest in ("", ".*")))
# SGLang 0.5.4 then takes its own plain torch for norms, rotary and activations.
after_import("sglang.srt.custom_op", lambda module: setattr(module, "_is_cuda", False))
after_import("sglang.srt.models.utils", lambda module: setattr(module, "enable_fused_set_kv_buffer", lambda *_: False))
after_import("sglang.srt.layers.dual_gemm", lambda module: setattr(module.DualGemm, "_select_mode", lambda *_: None))
if _FOLDER:
    after_import("triton", _note_compiles)
if _FOLDER.endswith("unwarmed"):
    after_import("attn_hal.engines.sglang.warming", lambda module: setattr(module, "warm", lambda *_: None))
