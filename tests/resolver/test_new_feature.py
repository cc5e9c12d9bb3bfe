"""A feature is opt-in: one that is added to an operation's declaration is refused by every provider, unedited."""

import subprocess
import sys

import pytest
import torch

import attn_hal
from attn_hal.conformance.cases import EXTEND
from attn_hal.hal.dispatch import dispatch, request_of

# It edits the declaration as it is imported, so that a provider which claims features by subtraction claims this one.
_PROGRAM = """
import re
from importlib.machinery import SourceFileLoader

def get_code(self, name, original=SourceFileLoader.get_code):
    if name != "attn_hal.hal.ops.attention":
        return original(self, name)
    source = self.get_source(name).replace('    PAGED = ', '    BIAS = "bias"\\n    PAGED = ', 1)
    field = '    bias: Annotated[Maybe, Array([("batch", "heads")], FLOAT_DTYPES, feature=Feature.BIAS)] = None\\n'
    return compile(source.replace("\\n    @property\\n", field + "\\n    @property\\n", 1), self.path, "exec")

SourceFileLoader.get_code = get_code

import pytest, torch
from attn_hal import UnsupportedError
from attn_hal.hal import registry
from attn_hal.hal.dispatch import dispatch
from attn_hal.plugin import Feature, Request

for name in registry.names():
    provider = registry.load(name)
    for kernel in (provider, *getattr(provider, "routes", ())):
        assert Feature.BIAS not in kernel.features, kernel

from attn_hal.fallbacks.triton import features

lists = [each for each in vars(features).values() if isinstance(each, frozenset)]
assert len(lists) >= 5 and not any(Feature.BIAS in each for each in lists)

q = torch.ones(2, 1, 4, 64, dtype=torch.bfloat16)
dispatch(Request(q, q, q))
with pytest.raises(UnsupportedError) as raised:
    dispatch(Request(q, q, q, bias=torch.ones(2, 4)))
assert all("does not support bias" in raised.value.refusals[name] for name in ("native", "torch")), raised.value
with pytest.raises(ValueError, match=re.escape("bias has shape (3, 4), expected (2, 4) to match q")):
    dispatch(Request(q, q, q, bias=torch.ones(3, 4)))
assert "Tensor? bias" in str(torch.ops.attn_hal.attend.default._schema)
"""


def test_every_provider_refuses_a_new_feature():
    ended = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr


def test_the_lse_conventions_are_fields_that_a_provider_honours_or_refuses():
    call = EXTEND.build()
    call = call.replace(cache_seqlens=torch.zeros_like(call.arguments["cache_seqlens"]), sinks=torch.ones(EXTEND.heads))
    request, _ = request_of(call.callable, **call.arguments)
    with attn_hal.use("torch"):
        for in_lse, empty, expected in (
            (True, torch.inf, 1),
            (False, torch.inf, torch.inf),
            (False, -torch.inf, -torch.inf),
        ):
            assert (dispatch(request._replace(sinks_in_lse=in_lse, empty_lse=empty))[1] == expected).all()
    with attn_hal.use("native"), pytest.raises(attn_hal.UnsupportedError, match="other conventions"):
        dispatch(request._replace(empty_lse=torch.inf))
