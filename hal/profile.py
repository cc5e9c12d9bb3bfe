"""What `attn-hal tune` measured on one chip: who is fastest on each layer, and the portable kernel's settings."""

import functools
import importlib
import importlib.util
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from attn_hal.hal.errors import warn_caller
from attn_hal.hal.files import read_json
from attn_hal.hal.ops import Feature, Signature
from attn_hal.hal.settings import device_info, settings, split_names

FORMAT = 1
PHASES = ("decode", "verify", "prefill")
TILES = ("few_rows", "many_rows", "prefill")
TILE_VALUES = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "warps": (1, 2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5, 6),
    "resident": (1, 2, 4, 8),
    "registers": (0, 128, 255),
}
# The features that tell a model's layers apart. The others come and go with the call.
_LAYER_FEATURES = frozenset({Feature.WINDOW, Feature.SINKS, Feature.SOFTCAP, Feature.QV})


@dataclass
class LayerProfile:
    providers: dict[str, list[str]] = field(default_factory=dict)  # by phase, the fastest first
    tiles: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass
class Profile:
    chip: str
    triton: str | None
    layers: dict[str, LayerProfile] = field(default_factory=dict)

    @classmethod
    def empty(cls, device: torch.device) -> "Profile":
        uses_triton = device.type != "cpu" and importlib.util.find_spec("triton")
        return cls(str(device_info(device)), importlib.import_module("triton").__version__ if uses_triton else None)

    def write(self, path: Path) -> None:
        """Whole or not at all, since a server may start while it is written."""
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with draft.open("w", encoding="utf-8") as file:
                print(json.dumps({"format": FORMAT, **asdict(self)}, indent=1), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def layer_name(signature: Signature) -> str:
    return f"{signature.op.value} ({signature.describe(signature.features & _LAYER_FEATURES)})"


def phase_of(signature: Signature) -> str:
    return "decode" if signature.single_query else "verify" if signature.few_queries else "prefill"


def _object(where: str, value: Any, keys: Collection[str] | None = None, required: bool = False) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} is {json.dumps(value)[:40]}, expected an object")
    if keys is not None and (unknown := [key for key in value if key not in keys]):
        raise ValueError(f"{where} has {unknown[0]!r}, expected only {', '.join(keys)}")
    if required and (missing := [key for key in keys or () if key not in value]):
        raise ValueError(f"{where} has no {missing[0]!r}")
    return value


def _layer(where: str, content: Any) -> LayerProfile:
    layer = LayerProfile(**_object(where, content, ("providers", "tiles")))
    for phase, names in _object(f"{where}, providers", layer.providers, PHASES).items():
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{where}, providers of {phase} is {json.dumps(names)}, expected a list of names")
        layer.providers[phase] = list(split_names(names))
    for name, tile in _object(f"{where}, tiles", layer.tiles, TILES).items():
        for key, value in _object(f"{where}, tile {name}", tile, TILE_VALUES).items():
            if isinstance(value, bool) or value not in TILE_VALUES[key]:
                raise ValueError(f"{where}, {key} of {name} is {json.dumps(value)}, expected one of {TILE_VALUES[key]}")
            tile[key] = int(value)
    return layer


@functools.cache
def read(path: Path) -> Profile | None:
    """None, with a warning, for another format."""
    content = read_json(path)
    try:
        version: Any = _object("it", content).get("format")
        if type(version) not in (int, float) or version % 1 != 0:
            raise ValueError(f"its format is {json.dumps(version)}, expected {FORMAT}")
        if version != FORMAT:
            warn_caller(f"attn_hal passes over the profile {path}: its format is {version}, and we read {FORMAT}")
            return None
        _object("it", content, ("format", "chip", "triton", "layers"), required=True)
        if not isinstance(content["chip"], str) or not isinstance(content["triton"], str | None):
            raise ValueError("its chip and its triton must be text")
        layers = {name: _layer(f"layer {name!r}", each) for name, each in _object("layers", content["layers"]).items()}
    except ValueError as error:
        raise ValueError(f"{path} is not a profile of `attn-hal tune`: {error}") from None
    return Profile(content["chip"], content["triton"], layers)


@functools.cache
def of_device(device: torch.device) -> Profile | None:
    """The profile that ATTN_HAL_PROFILE names, if it was made on such a device."""
    path = settings().profile
    profile = None if path is None else read(path)
    if profile is None:
        return None
    here = Profile.empty(device)
    for what, theirs, ours in (("on", profile.chip, here.chip), ("with Triton", profile.triton, here.triton)):
        if theirs != ours:
            warn_caller(f"attn_hal passes over the profile {path} on {device}: it was made {what} {theirs}, not {ours}")
            return None
    return profile


_on_trial: ContextVar[Profile | None] = ContextVar("attn_hal_profile", default=None)


@contextmanager
def on_trial(profile: Profile) -> Iterator[None]:
    """For planning with settings that are yet to be timed. Choices that a policy remembers are not made again."""
    token = _on_trial.set(profile)
    try:
        yield
    finally:
        _on_trial.reset(token)


def for_layer(signature: Signature) -> LayerProfile:
    """Empty where a row's bits must not change from phase to phase, or from one machine's profile to another's."""
    profile = _on_trial.get() or of_device(signature.device)
    if profile is None or signature.single_split or Feature.BATCH_INVARIANT in signature.features:
        return LayerProfile()
    return profile.layers.get(layer_name(signature)) or LayerProfile()
