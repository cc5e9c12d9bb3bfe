"""Run once for each release, with its packages: writes the models, and builds what every engine would build in turn.

Usage: python -m ci.sglang_gpu.prepare models|kernels FOLDER
"""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from pathlib import Path

import torch

from ci.sglang_gpu.jobs import TIMED_MODEL

_SIZES = {
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.042,  # Sharp attention, so that the tokens depend on it.
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_BF16 = torch.bfloat16
# SGLang 1 compiles these with nvcc as it starts, one after another. The arguments are those of our models.
_KERNELS = [
    ("activation.activation", methodcaller("activation_module", _BF16, fast_math=True)),
    ("attention.clamp_position", methodcaller("_jit_clamp_position_module", torch.int64)),
    ("attention.rope", methodcaller("_jit_fused_rope_module", False, 64, _BF16, _BF16)),
    ("attention.rope", methodcaller("_jit_fused_rope_module", True, 64, _BF16, _BF16)),
    ("attention.rope", methodcaller("_jit_fused_rope_module", True, 128, _BF16, _BF16)),
    ("gemm.dsv3_fused_a_gemm", methodcaller("dsv3_fused_a_gemm_module", 1024, 832, True)),
    ("kvcache.kvcache", methodcaller("_jit_kvcache_module", 1024, 1024, 0)),
    ("kvcache.kvcache", methodcaller("_jit_kvcache_module", 512, 512, 0)),
    ("kvcache.kvcache", methodcaller("_jit_kvcache_module", 2048, 2048, 0)),
    ("kvcache.set_mla_kv_buffer", methodcaller("set_mla_kv_buffer_module", 1024, 128, True)),
    ("memory.small_field_copy", methodcaller("_jit_small_field_copy_module")),
    ("sampling.argmax_jit", methodcaller("_jit_argmax_module", torch.float32)),
    ("speculative.tree", methodcaller("_jit_tree_module")),
]


def write_models(folder: Path) -> None:
    if (folder / TIMED_MODEL).exists():
        return
    import transformers

    from tests.engines.with_sglang import models

    llama = partial(transformers.LlamaConfig, **_SIZES, num_key_value_heads=4, head_dim=128)
    configs = {
        "llama": llama(),
        "deepseek": models.deepseek_config(**_SIZES, q_lora_rank=256),
        "gemma2": models.gemma2_config(**_SIZES, num_key_value_heads=4, sliding_window=128),
    }
    if hasattr(transformers, "GraniteSWAConfig"):  # Sinks in every layer, and a window of 128 in all but the first.
        configs["granite"] = transformers.GraniteSWAConfig(
            **_SIZES, attention_multiplier=0.125, tie_word_embeddings=False
        )
    for name, config in configs.items():
        models.save_random(config, folder / name, dtype=_BF16)
    models.save_random(llama(), folder / "draft", noise=0.02, dtype=_BF16)
    # Half the layers of Llama 3 8B, so that three engines fit on one GPU. SGLang makes up the weights.
    large = {"vocab_size": 128256, "intermediate_size": 14336, "max_position_embeddings": 32768}
    timed = transformers.LlamaConfig(**large, num_hidden_layers=16, num_key_value_heads=8)
    timed.architectures = ["LlamaForCausalLM"]
    timed.save_pretrained(folder / TIMED_MODEL)


def build_kernels() -> None:
    for module in ("entrypoints.engine", "models.deepseek_v2"):  # This leaves their bytecode for the engines.
        importlib.import_module(f"sglang.srt.{module}")
    if importlib.util.find_spec("sglang.kernels"):
        builds = [(build, importlib.import_module(f"sglang.kernels.ops.{module}")) for module, build in _KERNELS]
        with ThreadPoolExecutor(len(builds)) as pool:
            for future in [pool.submit(*build) for build in builds]:
                future.result()


if __name__ == "__main__":
    write_models(Path(sys.argv[2])) if sys.argv[1] == "models" else build_kernels()
