"""A mask as one span of keys for each query, which takes memory linear in the length."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from attn_hal.engines.transformers.calls import Call, Spans
from attn_hal.engines.transformers.fallback import give_way

# The mask's rows from `start` to `stop`, as (batch, queries, keys) booleans.
Rows = Callable[[int, int], Tensor]
# A mask is read this many entries at a time, so that memory stays linear in the length.
_BLOCK_ENTRIES = 1 << 24
_OPERATORS = "add radd iadd sub rsub isub mul rmul imul truediv neg abs eq ne lt le gt ge setitem"


@dataclass(eq=False)
class SpanMask:
    """What a model passes to its layers in place of a mask tensor.

    Once a model computes with it, it is the additive tensor of eager attention, which every model is written for.
    """

    spans: Spans
    shape: torch.Size  # (batch, 1, queries, keys)
    dtype: torch.dtype
    device: torch.device
    rule: Any = None  # the Rule that gave the spans, if one did
    window: tuple[int, int] | None = None  # as `window_size`, if nothing else but packing limits the spans
    calls: list[Call] | None = None  # known from the start, or planned by the first layer
    tensor: Tensor | None = None
    _visible: Tensor | None = None

    ndim: ClassVar[int] = 4

    def hides_nothing(self) -> bool:
        return self.window == (-1, -1) and self.rule.sequence_ids is None

    def visible(self) -> Tensor:
        """As booleans, for SDPA. Layers share one tensor, as they would under `sdpa`."""
        if is_compiling():
            return self.spans.visible(self.shape[3])
        if self._visible is None:
            self._visible = self.spans.visible(self.shape[3])
        return self._visible

    def as_tensor(self) -> Tensor:
        if self.tensor is None:
            give_way("the model computes with its attention_mask", "it gets a dense one")
            self.tensor = additive(self.spans.visible(self.shape[3]), self.dtype).to(self.device)
        return self.tensor

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "SpanMask | Tensor":
        """The hooks that spread a model over devices call this before each layer."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.tensor is not None or like.dtype != self.dtype:
            return self.as_tensor().to(*args, **kwargs)
        return self if like.device == self.device else replace(self, device=like.device)

    def __getitem__(self, index: Any) -> "SpanMask | Tensor":
        """Gemma 4 keeps the last queries alone, and older models cut the keys to the length that they already have."""
        sliced = isinstance(index, tuple) and len(index) == 4 and all(isinstance(each, slice) for each in index)
        if sliced and self.tensor is None:
            shape = torch.empty(self.shape, device="meta")[index].shape
            if (shape[0], shape[1], shape[3]) == (self.shape[0], 1, self.shape[3]):
                starts, ends, seen = self.spans
                if shape[2] == self.shape[2]:
                    return self
                return SpanMask(Spans(starts[:, index[2]], ends[:, index[2]], seen), shape, self.dtype, self.device)
        return self.as_tensor()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if callable(getattr(Tensor, name)):  # Asking `hasattr` builds nothing.
            return lambda *args, **kwargs: getattr(self.as_tensor(), name)(*args, **kwargs)
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(SpanMask, SpanMask.as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    return lambda mask, *operands: getattr(mask.as_tensor(), name)(*operands)


for _name in _OPERATORS.split():
    setattr(SpanMask, f"__{_name}__", _operator(f"__{_name}__"))


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)


def read_spans(rows: Rows, batch: int, queries: int, keys: int, device: torch.device) -> Spans | None:
    """From a mask's values. None if a query skips keys that others see. This waits for the device."""
    seen = torch.zeros(batch, keys, dtype=torch.bool, device=device)
    blocks = []
    step = max(1, _BLOCK_ENTRIES // (batch * keys))
    for start in range(0, queries, step):
        block = rows(start, min(queries, start + step))
        seen |= block.any(1)
        ones = block.to(torch.uint8)
        blocks.append(torch.stack([ones.argmax(-1), keys - ones.flip(-1).argmax(-1), ones.sum(-1)]))
    starts, ends, counts = torch.cat(blocks, dim=-1)
    spans = Spans(starts, torch.where(counts > 0, ends, starts), seen)
    first, past = spans.among_seen()
    return spans if torch.equal(past - first, counts) else None
