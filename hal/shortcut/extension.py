"""Loads the extension, and measures in the running torch the few things that torch's stable interface leaves open."""

import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from attn_hal.hal.request import Op, Request
from attn_hal.hal.settings import settings
from attn_hal.hal.torch_symbols import torch_symbol

_INTERFACE = 1
_REBUILD = "reinstall attn-hal with a C++17 compiler and Python's headers"
# Just past Python's own header, or after the flag of a MaybeOwned.
_HANDLE_OFFSETS = (object.__basicsize__, object.__basicsize__ + 8)
_KEYS_OFFSETS = range(0, 256, 8)
_ABI = 2 << 56 | 10 << 48
_loading = threading.Lock()  # Two threads' first calls must not both define the trial op.


@dataclass(frozen=True)
class Extension:
    Table: Callable[..., Any]
    Runner: Callable[..., Any]
    # Some releases of torch convert an op's first result by the type of its last, and so on.
    mirrors_result_types: bool


class _UnknownTorch(Exception):
    pass


def extension() -> Extension | None:
    loaded = load()
    return None if isinstance(loaded, str) else loaded


def load() -> Extension | str:
    """The extension, or why repeated calls stay in Python."""
    if settings().no_shortcut:
        return "turned off by ATTN_HAL_NO_SHORTCUT"
    with _loading:
        return _load()


@functools.cache
def _load() -> Extension | str:
    try:
        module = importlib.import_module("attn_hal.hal.shortcut._extension")
    except ImportError as error:
        return f"its C++ extension was not built, or does not load ({error}): {_REBUILD}"
    if module.INTERFACE != _INTERFACE:
        return f"its C++ extension was built from another version of attn-hal: {_REBUILD}"
    if torch_symbol("torch_call_dispatcher") is None:
        return "needs torch 2.10 or later"
    try:
        # The first call may come under any mode, and the samples must be plain tensors.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            module.connect(_address, *_offsets(), torch.Tensor, torch.nn.Parameter, Request, Op)
            return Extension(module.Table, module.Runner, _mirrors_result_types())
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


def _mirrors_result_types() -> bool:
    library = torch.library.Library("attn_hal", "FRAGMENT")
    try:
        library.define("result_order() -> (int, int?)")
        library.impl("result_order", lambda: (1, 2), "CompositeImplicitAutograd")
        stack = (ctypes.c_uint64 * 2)()
        call = ctypes.PYFUNCTYPE(ctypes.c_int32, *[ctypes.c_char_p] * 2, ctypes.c_void_p, ctypes.c_uint64)
        failed = call(_address("torch_call_dispatcher"))(b"attn_hal::result_order", b"", stack, _ABI)
    finally:
        library._destroy()
    # An optional result comes as an address, and a plain one as itself.
    plain = stack[0] == 1, stack[1] == 2
    if failed or plain[0] == plain[1]:
        raise _UnknownTorch("its stable call of an op returns results in another form")
    return plain[1]
