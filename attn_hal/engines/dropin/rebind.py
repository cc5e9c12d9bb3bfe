"""Reaches the copies that `from module import name` made before a name was replaced."""

import sys


def rebind_in_sglang(old: object, new: object) -> None:
    """Point every global of SGLang's imported modules that is `old` at `new`."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang."):
            namespace = getattr(module, "__dict__", {})
            namespace.update({key: new for key, value in list(namespace.items()) if value is old})
