"""A call of a public function, and the hostile memory that its tensors are placed in."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from attn_hal import flash_attn, flash_mla, indexer, merge

# fused: a slice of a wider buffer. head_major: heads outside tokens. unaligned: no row starts on 16 bytes by design.
Layout = Literal["contiguous", "fused", "head_major", "unaligned"]
GARBAGE_PAGES = (-1, 2147480000)


@dataclass(frozen=True)
class Call:
    """A public function by name, with keyword arguments."""

    function: str
    arguments: dict[str, Any]

    @property
    def callable(self) -> Callable[..., Any]:
        module = next(module for module in (flash_attn, flash_mla, indexer, merge) if hasattr(module, self.function))
        function: Callable[..., Any] = getattr(module, self.function)
        return function

    def run(self) -> tuple[Tensor, ...]:
        """Its results under the overrides in force, always as a tuple."""
        results = self.callable(**self.arguments)
        return results if isinstance(results, tuple) else (results,)

    def replace(self, **arguments: Any) -> "Call":
        return Call(self.function, self.arguments | arguments)

    def clone(self) -> "Call":
        """The same call on copies of its storages, with the same strides and sharing."""
        copies: dict[int, torch.UntypedStorage] = {}

        def twin(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(twin, value))
            if not isinstance(value, Tensor):
                return value
            storage = value.untyped_storage()
            if storage.data_ptr() not in copies:
                copies[storage.data_ptr()] = storage.clone()
            return value.new_empty(0).set_(
                copies[storage.data_ptr()], value.storage_offset(), value.shape, value.stride()
            )

        return Call(self.function, {name: twin(value) for name, value in self.arguments.items()})


class Source:
    """Seeded values, drawn on the CPU so that every device gets the same ones."""

    def __init__(self, seed: int, device: torch.device | str, layout: Layout) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.device, self.layout = torch.device(device), layout

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator)

    def garbage_pages(self, *shape: int) -> Tensor:
        return torch.tensor(GARBAGE_PAGES)[self.integers(0, 2, *shape)]

    def ints(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(self.device)

    def place(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """The values on the device in the layout. What surrounds them is NaN, or a page number far past any pool."""
        if self.layout == "contiguous":
            return values.to(dtype).to(self.device)
        if self.layout == "head_major":
            axes = (-2, -3) if values.dim() > 2 else (0, 0)
            return values.transpose(*axes).contiguous().to(dtype).to(self.device).transpose(*axes)
        before, after = (16, 48) if self.layout == "fused" else (1, 2)
        filler = math.nan if values.is_floating_point() else 255 if dtype == torch.uint8 else GARBAGE_PAGES[1]
        buffer = values.new_full((*values.shape[:-1], before + values.shape[-1] + after), filler)
        buffer[..., before:-after] = values
        return buffer.to(dtype).to(self.device)[..., before:-after]

    def out(self, shape: tuple[int, ...], query_dtype: torch.dtype) -> Tensor:
        return self.place(poison(*shape), torch.bfloat16 if query_dtype.itemsize == 1 else query_dtype)


def poison(*shape: int) -> Tensor:
    return torch.full(shape, math.nan, dtype=torch.float32)
