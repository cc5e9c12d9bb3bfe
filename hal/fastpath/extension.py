"""Loads the extension, and measures in the running torch the few things that torch's stable interface leaves open."""

import ctypes
import functools
import importlib
import threading
from collections.abc import Iterable
from types import ModuleType

import torch

from attn_hal.hal.settings import settings
from attn_hal.hal.torch_symbols import torch_symbol

_INTERFACE = 5
_REBUILD = "reinstall attn-hal with a C++17 compiler and Python's headers"
# Just past Python's own header, or after the flag of a MaybeOwned.
_HANDLE_OFFSETS = (object.__basicsize__, object.__basicsize__ + 8)
_KEYS_OFFSETS = range(0, 256, 8)
_RESULT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.uint8)
_loading = threading.Lock()


class _UnknownTorch(Exception):
    pass


def extension() -> ModuleType | None:
    loaded = load()
    return None if isinstance(loaded, str) else loaded


def load() -> ModuleType | str:
    """The extension, or why repeated calls stay in Python."""
    if settings().no_shortcut:
        return "turned off by ATTN_HAL_NO_SHORTCUT"
    with _loading:
        return _load()


@functools.cache
def _load() -> ModuleType | str:
    try:
        module = importlib.import_module("attn_hal.hal.fastpath._extension")
    except ImportError as error:
        return f"its C++ extension was not built, or does not load ({error}): {_REBUILD}"
    if module.INTERFACE != _INTERFACE:
        return f"its C++ extension was built from another version of attn-hal: {_REBUILD}"
    if torch.__version__ < "2.8":
        return "needs torch 2.8 or later"
    try:
        # The first call may come under any mode, and the samples must be plain tensors.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            samples = [torch.empty(0, dtype=dtype, device="cpu") for dtype in _RESULT_DTYPES]
            module.connect(_address, *_offsets(), torch.Tensor, torch.nn.Parameter, samples)
            return module
    except (_UnknownTorch, AttributeError, RuntimeError) as error:
        return f"does not know this torch: {error}"


def _address(name: str) -> int:
    if (address := torch_symbol(name)) is None:
        raise _UnknownTorch(f"it has no {name}")
    return address


def _offsets() -> tuple[int, int]:
    """Of the at::Tensor in a Python tensor, and of the dispatch keys in a TensorImpl."""
    plain = torch.empty(2, device="cpu")
    samples = plain, torch._neg_view(plain), torch.empty(2, device="meta")
    handles = [(id(sample), sample._cdata) for sample in samples]
    keys = [(sample._cdata, torch._C._dispatch_keys(sample).raw_repr()) for sample in samples]
    return _offset("payload", _HANDLE_OFFSETS, handles), _offset("dispatch keys", _KEYS_OFFSETS, keys)


def _offset(what: str, candidates: Iterable[int], samples: list[tuple[int, int]]) -> int:
    """The first offset at which every sample's address holds that sample's word."""
    for offset in candidates:
        if all(ctypes.c_uint64.from_address(address + offset).value == word for address, word in samples):
            return offset
    raise _UnknownTorch(f"a tensor's {what} could not be found")
