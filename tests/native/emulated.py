"""The kernels of another architecture as a `Library`. Python and torch stay on this CPU, and only C++ is emulated.

A call's struct, and every storage whose address it holds, are copied to an arena that both processes map, and back.
"""

import ctypes
import functools
import mmap
import subprocess

import numpy as np
import torch

from attn_hal.fallbacks.native import abi
from attn_hal.fallbacks.native.library import Library

_ARENA_BYTES = 1 << 30
_PAGE = 4096


class Emulator:
    def __init__(self, command, arena):
        with open(arena, "w+b") as file:
            file.truncate(_ARENA_BYTES)
            self._arena = mmap.mmap(file.fileno(), 0)
        self._here = ctypes.addressof(ctypes.c_char.from_buffer(self._arena))
        self._process = subprocess.Popen([*command, arena], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._there = self._answer()
        self._storages = {}
        assert self._call("abi", 0) == abi.FINGERPRINT

    def close(self):
        self._process.communicate()

    def library(self, monkeypatch):
        self._watch_addresses(monkeypatch)
        isa = abi.ISAS[self._call("best_isa", len(abi.ISAS) - 1)]
        names = "attend", "merge_states", "logits", "topk", "gather"
        return Library(isa, abi.Pool(), *(functools.partial(self._run, name) for name in names))

    def _watch_addresses(self, monkeypatch):
        """A struct holds bare addresses, so each one's storage is noted when it is asked for."""
        data_ptr = torch.Tensor.data_ptr

        def noting(tensor):
            self._storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return data_ptr(tensor)

        monkeypatch.setattr(torch.Tensor, "data_ptr", noting)

    def _answer(self):
        line = self._process.stdout.readline()
        assert line, f"the emulator ended with status {self._process.wait()}"
        return int(line)

    def _call(self, name, argument):
        print(f"attn_hal_{name}", argument, file=self._process.stdin, flush=True)
        return self._answer()

    def _run(self, name, struct):
        given = np.frombuffer(bytes(getattr(struct, "_obj", struct)), np.int64)
        words, end, copies = given.copy(), _PAGE, []
        for address, storage in self._storages.items():
            size = storage.nbytes()
            if size and (inside := (address <= given) & (given < address + size)).any():
                offset = end + (address - end) % _PAGE  # with the alignment that it had
                words[inside] += self._there + offset - address
                copies.append((self._here + offset, address, size))
                end = offset + size
        assert end <= _ARENA_BYTES
        self._arena[: words.nbytes] = words.tobytes()
        for copy, original, size in copies:
            ctypes.memmove(copy, original, size)
        status = self._call(name, self._there)
        for copy, original, size in copies:
            ctypes.memmove(original, copy, size)
        self._storages.clear()
        return status
