"""A model's attention layers on one rank, read from its config.json, as workloads and as conformance cases."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from attn_hal.bench.workload import DTYPES, SPARSE_CALLS, Workload
from attn_hal.conformance import Attention, Case, Sparse, cases
from attn_hal.hal.files import read_json

_SPELLINGS = {
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "hidden_size": ("n_embd", "d_model"),
    "head_dim": ("kv_channels",),
}
# Gemma's files leave out what equals these.
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
# The batch, the query tokens and the keys of each row.
_SIZES = {
    "gpu": {
        "decode-few": (4, 1, 8192),
        "decode-many": (64, 1, 2048),
        "verify": (16, 4, 4096),
        "prefill": (4, 2048, 2048),
        "prefill-cached": (2, 512, 8192),
    },
    "cpu": {"decode": (8, 1, 1024), "verify": (4, 4, 1024), "prefill": (1, 512, 512)},
}
_LARGEST = 2**24


def _config_path(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.is_absolute() or model.startswith(".") or path.suffix == ".json":
        return path
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(f"{model} is no folder here, and a model's name needs `pip install huggingface_hub`") from None
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # Its errors have no common base.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{model} is no folder here, and the hub gave no config.json for it: {reason}") from None


class _Config:
    def __init__(self, content: Any) -> None:
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        inner = [content[key] for key in ("text_config", "llm_config") if isinstance(content.get(key), dict)]
        given = {key: value for part in (content, *inner) for key, value in part.items() if value is not None}
        self.family = str(given.get("model_type", ""))
        self._values = (_GEMMA if self.family.startswith("gemma") else {}) | given

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        key = next((key for key in (name, *_SPELLINGS.get(name, ())) if key in self._values), name)
        value = self._values.get(key, default)
        if value is None:
            raise ValueError(f"it has no {name}")
        if key in self._values and (type(value) not in (int, float) or not least <= value <= _LARGEST or value % 1):
            raise ValueError(f"{key} is {json.dumps(value)}, expected a whole number from {least} to {_LARGEST}")
        return int(value)

    def get(self, name: str, default: Any) -> Any:
        """A value of the default's type. An int serves for a float."""
        value = self._values.get(name, default)
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise ValueError(f"{name} is {json.dumps(value)}, expected a {type(default).__name__}")
        return value


def _per_rank(what: str, count: int, ranks: int, replicated: bool = False) -> int:
    if count % ranks and not (replicated and ranks % count == 0):
        raise ValueError(f"its {count} {what} can't be shared out among {ranks} ranks")
    return max(count // ranks, 1)


def _latent_layers(config: _Config, plain: Workload) -> list[Workload]:
    latent, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    dim, dim_v = config.size("qk_nope_head_dim") + rope, config.size("v_head_dim")
    layers = [
        replace(plain, name="mla", call="mla", kv_heads=1, dim=latent + rope, dim_v=latent),
        replace(plain, name="mha", call="varlen", kv_heads=plain.heads, dim=dim, dim_v=dim_v),
    ]
    topk = config.size("index_topk", 0)
    return layers + [Workload("sparse", call, heads=plain.heads, topk=topk) for call in SPARSE_CALLS if topk]


def _layers(config: _Config, ranks: int, page: int) -> list[Workload]:
    if config.get("compress_ratios", []):
        raise ValueError("its compressed attention has no workloads here")
    heads, dtype = config.size("num_attention_heads"), config.get("dtype", config.get("torch_dtype", "bfloat16"))
    # Engines serve a float32 checkpoint in float16.
    dtype = "fp16" if dtype in ("float16", "float32") else "bf16"
    plain = Workload("full", "kvcache", heads=_per_rank("heads", heads, ranks), page=page, dtype=dtype)
    if config.size("kv_lora_rank", 0):
        return _latent_layers(config, plain)
    one_kv_head = config.get("multi_query", False) and not config.get("new_decoder_architecture", False)
    kv_heads = 1 if one_kv_head else config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"its {kv_heads} KV heads don't divide its {heads} heads")
    dim = config.size("head_dim", 0)
    if not dim:
        dim, rest = divmod(config.size("hidden_size"), heads)
        if rest:
            raise ValueError(f"it has no head_dim, and its {heads} heads don't divide its hidden_size")
    softcap = config.get("attn_logit_softcapping", 0.0)
    if not 0 <= softcap <= _LARGEST:
        raise ValueError(f"attn_logit_softcapping is {json.dumps(softcap)}, expected a number from 0 to {_LARGEST}")
    full = replace(
        plain, kv_heads=_per_rank("KV heads", kv_heads, ranks, replicated=True), dim=dim,
        dim_v=config.size("v_head_dim", dim), softcap=softcap, sinks=config.family == "gpt_oss",
    )  # fmt: skip
    window = config.size("sliding_window", 0, least=0) if config.get("use_sliding_window", True) else 0
    kinds = config.get("layer_types", ["full_attention", "sliding_attention"])
    sliding = [replace(full, name="sliding", window=window - 1)] if window and "sliding_attention" in kinds else []
    return [full] * ("full_attention" in kinds or not sliding) + sliding


def model_workloads(model: str, ranks: int = 1, page: int = 1, kind: str = "gpu") -> dict[str, Workload]:
    """Decode, verify and prefill of each kind of layer. `model` is a folder, a config.json, or a name on the hub."""
    path = _config_path(model)
    content = read_json(path)
    try:
        layers = _layers(_Config(content), ranks, page)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    workloads = {}
    for layer in layers:
        for row, (batch, q, kv) in _SIZES[kind].items():
            # MLA prefills unabsorbed, and each sparse call has its own phases.
            if layer.call == "kvcache" or row.startswith("prefill") == (layer.call in ("varlen", "sparse-prefill")):
                name = f"{layer.name}-{row}"
                workloads[name] = replace(
                    layer, name=name, batch=1 if layer.call == "sparse-prefill" else batch, q=q, kv=kv
                )
    return workloads


def _spec(w: Workload) -> Attention | Sparse:
    queries = min(w.q, 70)
    if w.call in SPARSE_CALLS:
        base = cases.SPARSE_DECODE if w.call == "sparse-decode" else cases.SPARSE_PREFILL
        return replace(base, heads=w.heads, topk=w.topk, queries=min(queries, 4))
    # Where the window is short enough for a small case, one sequence outgrows it.
    longest = max(300, w.window + 100 if w.window <= 1024 else 0)
    spec = Attention(
        q_lens=(queries, queries if w.q <= 4 else 5, queries), k_lens=(longest, 37, queries), heads=w.heads,
        kv_heads=w.kv_heads, dim=w.dim, dim_v=w.dim_v, dtype=DTYPES[w.dtype], page_size=w.page, softcap=w.softcap,
        window=(w.window, 0) if w.window >= 0 else (-1, -1), sinks=torch.bfloat16 if w.sinks else None, lse=False,
    )  # fmt: skip
    if w.call == "varlen":
        return replace(spec, function=cases.VARLEN, page_size=None, lengths="implied")
    if w.through_qv:
        return replace(spec, dim=w.dim - w.dim_v, qv=True, layout="fused")
    return replace(spec, function=cases.MLA) if w.call == "mla" else spec


def model_cases(model: str, ranks: int = 1, page: int = 1) -> list[Case]:
    """The same calls, small enough for the oracle."""
    workloads = model_workloads(model, ranks, page, "cpu")
    return [Case(name, name.partition("-")[0], _spec(workload)) for name, workload in workloads.items()]
