"""Stand-ins for packages that SGLang imports, and that have nothing to do with attention."""

import importlib.machinery
import importlib.util
import sys
import types

from attn_hal.engines.dropin.after_import import after_import


class _WithAnyConstant(type):
    def __getattr__(cls, name):
        if not name.isupper():
            raise AttributeError(name)
        return name


class _Inert(metaclass=_WithAnyConstant):
    def __init__(self, *args, **kwargs):
        """SGLang calls some of these as it is imported, and never uses the result with a text model."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *args):
        return {"type": "any"}


class _Module(types.ModuleType):
    __version__ = "0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        # SGLang 0.5.4 defines these layers, then replaces them with vLLM's. Hand it back its own.
        own = sys.modules.get(self.__name__.replace("vllm.model_executor", "sglang.srt"), self)
        return vars(own).get(name) or type(name, (_Inert,), {})


class _Finder:
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        if name in self.names or any(name.startswith(known[:-1]) for known in self.names if known.endswith("*")):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def make_inert(*names):
    """Where these modules are missing, they import, and have any name. "package.*" is all below a package."""
    sys.meta_path.append(_Finder(names))


def stand_in():
    layers = "vllm.model_executor.layers"
    vllm = ["vllm", "vllm._custom_ops", "vllm.model_executor", layers, f"{layers}.activation", f"{layers}.layernorm"]
    if not importlib.util.find_spec("vllm"):
        make_inert(*vllm)
    if not importlib.util.find_spec("torchvision"):
        make_inert("torchvision", "torchvision.*")
    if not importlib.util.find_spec("sgl_kernel"):
        make_inert("sgl_kernel.top_k")
        after_import("torch", describe_no_missing_ops)

    # SGLang 1's speculation wants sgl-kernel's CPU build for its bookkeeping. Send it to its own Triton kernels.
    for module in ("cache_locs", "eagle", "spec_tree"):
        after_import(f"sglang.kernels.ops.speculative.{module}", _take_the_triton_branch)
    after_import("sglang.srt.mem_cache.allocation", lambda module: setattr(module, "_is_cpu", False))
    # Its batch-invariant matrix products are for GPUs, and later releases refuse a CPU for their sake.
    after_import("sglang.srt.batch_invariant_ops", lambda module: setattr(module, "enable_batch_invariant_mode", bool))


def _take_the_triton_branch(module):
    module._is_cpu, module._is_xpu = False, True


def describe_no_missing_ops(torch):
    register_fake = torch.library.register_fake

    def unless_missing(op, *args, **kwargs):
        return (lambda fake: fake) if str(op).startswith("sgl_kernel::") else register_fake(op, *args, **kwargs)

    torch.library.register_fake = unless_missing
