"""Stands for libcuda where there is no GPU. It reads each launch as the kernel's PTX declares it."""

import ctypes
import re
import struct
import threading
import traceback
from typing import NamedTuple

from attn_hal.fallbacks.triton.interpreter import interpret
from attn_hal.fallbacks.triton.program import map_leaves

STREAM = 0x7F00_0000_1000
INVALID_VALUE, INVALID_CONTEXT = 1, 201
_CONFIG = struct.Struct("7IPPI")
_CODES = {"u64": "Q", "u32": "i", "f32": "f"}


class Seen(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    shared_memory: int
    stream: int
    attributes: dict
    parameters: tuple


class FakeDriver:
    def __init__(self):
        self.launches, self.status, self.interprets = [], 0, True
        self.compiled = {}  # (program, kernel) by cubin
        self._modules, self._shared_memory, self.contexts = [None], {}, {}
        kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.POINTER(ctypes.c_void_p))
        self.cuLaunchKernelEx = kind(self._launch)

    def _context(self):
        return self.contexts.get(threading.get_ident())

    def _launch(self, config, function, parameters, extra):
        try:
            return self.status or (
                self._run(config, function, parameters, extra) if self._context() else INVALID_CONTEXT
            )
        except Exception:  # ctypes would swallow it.
            traceback.print_exc()
            return INVALID_VALUE

    def _run(self, config, function, parameters, extra):
        assert (parameters, extra[0], extra[2], extra[4]) == (None, 1, 2, None)
        program, kernel = self._modules[function]
        layout = "".join(_CODES[each] for each in re.findall(r"^\s*\.param \.(\w+) ", kernel.asm["ptx"], re.MULTILINE))
        values = struct.unpack(layout, ctypes.string_at(extra[1], ctypes.c_size_t.from_address(extra[3]).value))
        *shape, shared_memory, stream, at, count = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
        assert kernel.metadata.shared == shared_memory <= self._shared_memory.get(function, 48 << 10)
        listed = struct.iter_unpack("i4x3I52x", ctypes.string_at(at, 72 * count))
        attributes = {key: tuple(value) for key, *value in listed}
        self.launches.append(
            Seen(kernel.name, tuple(shape[:3]), tuple(shape[3:]), shared_memory, stream, attributes, values)
        )
        if self.interprets:
            rest = iter(values)
            interpret(
                program, shape[0], *map_leaves(lambda t: next(rest) if isinstance(t, str) else None, program.arguments)
            )
        return 0

    def cuCtxGetCurrent(self, context):
        context._obj.value = self._context()
        return 0

    def cuDeviceGet(self, device, index):
        return 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = 0x7F00_0000_2000
        return 0

    def cuCtxSetCurrent(self, context):
        self.contexts[threading.get_ident()] = context.value
        return 0

    def cuModuleLoadData(self, module, cubin):
        module._obj.value = len(self._modules)
        self._modules.append(self.compiled[cubin])
        return 0 if self._context() else INVALID_CONTEXT

    def cuModuleGetFunction(self, function, module, name):
        function._obj.value = module.value
        return 0 if f".entry {name.decode()}(" in self._modules[module.value][1].asm["ptx"] else INVALID_VALUE

    def cuFuncGetAttribute(self, value, attribute, function):
        value._obj.value = {1: 0, 4: 128}[attribute]
        return 0

    def cuFuncSetCacheConfig(self, function, mode):
        return 0

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        self._shared_memory[function.value] = value
        return 0

    def cuGetErrorString(self, status, text):
        text._obj.value = b"as the driver words it"
        return 0
