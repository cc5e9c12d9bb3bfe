"""Calls and what the real FlashAttention 3 and FlashMLA returned for them: vLLM 0.35.0's builds, on an H200.

calls.json gives each tensor by its values, or by the seed of a NumPy RandomState, whose stream never changes.
outputs.safetensors has each result under "<name>/<position>".
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from attn_hal.conformance import Call

_FOLDER = Path(__file__).parent
RECORDINGS = {each["name"]: each for each in json.loads((_FOLDER / "calls.json").read_text())}


def load(name, device="cpu"):
    """The call, and the recorded results on the CPU."""
    function, given = RECORDINGS[name]["function"], RECORDINGS[name]["arguments"]
    arguments = {key: _tensor(**value).to(device) if isinstance(value, dict) else value for key, value in given.items()}
    if function.startswith("flash_attn"):
        arguments["return_softmax_lse"] = True
    elif "kvcache" in function:
        arguments["tile_scheduler_metadata"] = None
    outputs = load_file(_FOLDER / "outputs.safetensors")
    return Call(function, arguments), [outputs[key] for key in sorted(outputs) if key.startswith(f"{name}/")]


def _tensor(dtype, values=None, seed=None, shape=None, scale=1.0):
    if values is not None:
        return torch.tensor(values, dtype=getattr(torch, dtype))
    if dtype != "packed656":
        drawn = np.random.RandomState(seed).standard_normal(shape) * scale
        return torch.tensor(drawn, dtype=torch.float32).to(getattr(torch, dtype))
    latent = _tensor("float8_e4m3fn", seed=seed, shape=(*shape, 512))
    log_scales = _tensor("float32", seed=seed + 1, shape=(*shape, 4), scale=0.3)
    rope = _tensor("bfloat16", seed=seed + 2, shape=(*shape, 64))
    return torch.cat([part.view(torch.uint8) for part in (latent, log_scales.exp(), rope)], -1)
