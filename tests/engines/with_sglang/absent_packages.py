"""Stand-ins for packages that SGLang imports on a CPU without AMX, and that have nothing to do with attention."""

import importlib.machinery
import importlib.util
import sys
import types


class _Unusable:
    def __init__(self, *args, **kwargs):
        raise NotImplementedError(f"{type(self).__name__} belongs to a package that these tests do not install")


class _Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        # SGLang 0.5.4 defines these layers, then replaces them with vLLM's. Hand it back its own.
        own = sys.modules.get(self.__name__.replace("vllm.model_executor", "sglang.srt"))
        return vars(own).get(name) or type(name, (_Unusable,), {}) if own else type(name, (_Unusable,), {})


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


def stand_in():
    # transformers must first see that torchvision is missing, or it would try to use it.
    import transformers.utils

    transformers.utils.is_torchvision_available()
    layers = "vllm.model_executor.layers"
    vllm = ["vllm", "vllm._custom_ops", "vllm.model_executor", layers, f"{layers}.activation", f"{layers}.layernorm"]
    wanted = {"torchvision": ["torchvision", "torchvision.*"], "vllm": vllm}
    absent = [name for package, names in wanted.items() if not importlib.util.find_spec(package) for name in names]
    sys.meta_path.append(_Finder(absent))
