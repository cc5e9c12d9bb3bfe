"""Calls and what the real FlashAttention 3, FlashMLA and DeepGEMM returned: vLLM 0.35.0's builds, on an H200.

calls.json gives each tensor by its values, or by the seed of a NumPy RandomState, whose stream never changes.
outputs.safetensors has each result under "<name>/<position>". The sparse_ files are the same for DeepSeek V4's
decode and the indexer, with -inf for each logit that the kernel leaves undefined.
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from attn_hal.conformance import Call, tokens
from attn_hal.conformance.call import Source

_FOLDER = Path(__file__).parent
RECORDINGS = {
    each["name"]: each | {"outputs": _FOLDER / f"{prefix}outputs.safetensors"}
    for prefix in ("", "sparse_")
    for each in json.loads((_FOLDER / f"{prefix}calls.json").read_text())
}


def load(name, device="cpu"):
    """The call, and the recorded results on the CPU."""
    function, given = RECORDINGS[name]["function"], RECORDINGS[name]["arguments"]
    arguments = {key: _argument(value, device) for key, value in given.items()}
    if function.startswith("flash_attn"):
        arguments["return_softmax_lse"] = True
    elif "kvcache" in function:
        arguments["tile_scheduler_metadata"] = None
    elif "paged" in function:
        arguments["schedule_meta"] = None
    outputs = load_file(RECORDINGS[name]["outputs"])
    return Call(function, arguments), [outputs[key] for key in sorted(outputs) if key.startswith(f"{name}/")]


def _argument(given, device):
    if not isinstance(given, dict):
        return given
    if "pair" in given:
        return tuple(_argument(each, device) for each in given["pair"])
    if given["dtype"] not in ("packed584", "index132"):
        return _tensor(**given).to(device)
    seed, shape = given["seed"], given["shape"]
    if given["dtype"] == "index132":
        layout, rest = tokens.fp8_index(128), [_tensor("positive", seed=seed + 1, shape=(*shape, 1))]
    else:
        exponents = torch.tensor(np.random.RandomState(seed + 2).randint(125, 129, (*shape, 8)), dtype=torch.uint8)
        layout, rest = tokens.LAYOUTS["V4"], [_tensor("bfloat16", seed=seed + 1, shape=(*shape, 64)), exponents]
    parts = _tensor("float8_e4m3fn", seed=seed, shape=(*shape, layout[0][2])), *rest
    rows = torch.cat([part.view(torch.uint8) for part in parts], -1)
    return tokens.split_pages(rows, layout, Source(0, device, "contiguous"))


def _tensor(dtype, values=None, seed=None, shape=None, scale=1.0):
    if values is not None:
        return torch.tensor(values, dtype=getattr(torch, dtype))
    if dtype == "positive":
        return _tensor("float32", seed=seed, shape=shape, scale=0.3).exp()
    if dtype != "packed656":
        drawn = np.random.RandomState(seed).standard_normal(shape) * scale
        return torch.tensor(drawn, dtype=torch.float32).to(getattr(torch, dtype))
    latent = _tensor("float8_e4m3fn", seed=seed, shape=(*shape, 512))
    scales = _tensor("positive", seed=seed + 1, shape=(*shape, 4))
    rope = _tensor("bfloat16", seed=seed + 2, shape=(*shape, 64))
    return torch.cat([part.view(torch.uint8) for part in (latent, scales, rope)], -1)
