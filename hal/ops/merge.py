"""Merging two attention results over disjoint keys: its fields, rules and results."""

from typing import Annotated, Any, NamedTuple

from torch import Tensor

from attn_hal.hal.ops.attention import Feature
from attn_hal.hal.ops.declaration import MAX_COUNT, Array, Check, Flag, Operation
from attn_hal.hal.ops.signature import Op
from attn_hal.hal.tensors import FLOAT_DTYPES

_VALUES, _LSE = [("tokens", "heads", "dim")], [("tokens", "heads")]


class MergeRequest(NamedTuple):
    """Two partial results to combine, with any strides. A provider writes into the outputs, which may be inputs."""

    v_a: Annotated[Tensor, Array(_VALUES, FLOAT_DTYPES, any_strides=True)]
    s_a: Annotated[Tensor, Array(_LSE, FLOAT_DTYPES, any_strides=True)]
    v_b: Annotated[Tensor, Array(any_strides=True)]
    s_b: Annotated[Tensor, Array(_LSE, FLOAT_DTYPES, any_strides=True)]
    v_merged: Annotated[Tensor, Array(any_strides=True, result=True)]
    s_merged: Annotated[Tensor, Array(_LSE, FLOAT_DTYPES, any_strides=True, result=True)]
    base2: Annotated[bool, Flag(feature=Feature.LOG2)]

    @property
    def op(self) -> Op:
        return Op.MERGE


MERGE_TENSORS = MergeRequest._fields.index("base2")


def _rules(check: Check, request: MergeRequest) -> None:
    dtype = check.declared("v_a").dtype
    for field in ("v_b", "v_merged"):
        check.tensor(field, _VALUES[0], (dtype,))
    for field in ("s_a", "s_b", "s_merged"):
        check.declared(field)


def _limits(check: Check, request: MergeRequest) -> None:
    check.at_most("v_a", request.s_a.numel(), MAX_COUNT, "rows (tokens × heads)")
    check.writable("v_merged")
    check.writable("s_merged")


def _facts(request: MergeRequest) -> dict[str, Any]:
    v, (_, heads, dim) = request.v_a, request.v_a.shape
    types = {"device": v.device, "q_dtype": v.dtype, "kv_dtype": v.dtype}
    return types | {"heads": heads, "kv_heads": heads, "dim": 0, "dim_v": dim, "features": set()}


def _results(request: MergeRequest) -> dict[str, Any]:
    v, s = request.v_merged, request.s_merged
    return {"v_merged": (v.shape, v.dtype), "s_merged": (s.shape, s.dtype)}


MERGE = Operation(Op.MERGE, MergeRequest, frozenset({"tokens"}), _rules, _limits, _facts, lambda _: {}, _results, {})
