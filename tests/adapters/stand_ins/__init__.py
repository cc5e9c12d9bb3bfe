"""Stand-ins for vendor packages: their signatures, limits and quirks, around real arithmetic on CPU tensors.

Where the real kernel would end the process or read outside a tensor, the stand-in raises.
"""

from types import ModuleType

import torch

_library = torch.library.Library("stand_in", "DEF")


def op(schema):
    """Makes the function a torch op, as the kernel under a vendor's wrapper is."""

    def define(function):
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")
        return getattr(torch.ops.stand_in, function.__name__)

    return define


def module(name, *functions, **attributes):
    made = ModuleType(name)
    vars(made).update({function.__name__: function for function in functions}, **attributes)
    return made


def package(*modules):
    """These modules and any parents that they lack, each an attribute of its parent."""
    by_name = {each.__name__: each for each in modules}
    for name in list(by_name):
        while "." in name:
            parent, _, child = name.rpartition(".")
            vars(by_name.setdefault(parent, ModuleType(parent))).update({child: by_name[name], "__path__": []})
            name = parent
    return list(by_name.values())
