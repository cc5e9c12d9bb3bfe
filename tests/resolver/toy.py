"""Plug-ins that serve varlen calls through our own torch kernel, with chosen flaws."""

import textwrap

_HEAD = """
import os
from attn_hal.fallbacks.reference import attend
from attn_hal.plugin import Feature, Op, Provider

ASKED, BOUND, RUN = [], [], []

class Base(Provider):
    ops = frozenset({Op.VARLEN})
    features = frozenset({Feature.PACKED_Q, Feature.PACKED_KV, Feature.CAUSAL, Feature.LSE})

    def refusals(self, signature):
        ASKED.append(signature)
        return [] if signature.dim == 64 else ["wants head size 64", "really does"]

    def bind(self, signature):
        BOUND.append(signature)
        return self.kernel

    def kernel(self, request):
        RUN.append(request.op)
        return attend(request)
"""


def install(process, imported=True, **bodies):
    """One provider for each keyword, whose value is the body of its class. Returns their module if `imported`."""
    classes = [
        f"class {name}(Base):\n    name = {name!r}\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        for name, body in bodies.items()
    ]
    entry_points = [f"{name} = toy_kernels:{name}" for name in bodies]
    process.install({"toy_kernels.py": "\n".join([_HEAD, *classes])}, "toy-kernels", entry_points=entry_points)
    # A module that is already imported is spared the trial import, which takes seconds with torch in it.
    return __import__("toy_kernels") if imported else None
