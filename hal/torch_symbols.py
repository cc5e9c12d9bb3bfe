"""Finds C functions in the running torch, so that our own C++ is linked against no release of it."""

import ctypes
import functools
from contextlib import suppress
from pathlib import Path

import torch


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    folder, libraries = Path(torch.__file__).parent / "lib", []
    for path in (*folder.glob("libtorch_cpu.*"), *folder.glob("libtorch_python.*")):
        with suppress(OSError):
            libraries.append(ctypes.CDLL(str(path)))
    return libraries


def torch_symbol(name: str) -> int | None:
    """Its address in libtorch_cpu or libtorch_python, or in a library that they have loaded."""
    for library in _libraries():
        with suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value
    return None
