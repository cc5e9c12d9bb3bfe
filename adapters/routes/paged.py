"""What the kernels that were written for engines share: packed queries, a page table, and a causal mask.

They return no LSE that we could vouch for, leave anything in a row that sees no key, and load whole pages.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from attn_hal.adapters import operands, rows
from attn_hal.adapters.base import HALF_DTYPES, Route, dtype_refusals, unless_ordinary
from attn_hal.hal.ops import FLASH_ATTN_OPS, Feature, Request, Signature
from attn_hal.hal.provider import Kernel

DESCALE_FEATURES = frozenset({Feature.Q_DESCALE, Feature.K_DESCALE, Feature.V_DESCALE})
FP8_CACHE_FEATURES = frozenset({Feature.FP8_KV, Feature.K_DESCALE, Feature.V_DESCALE})
# Takes the request, q as (T, H, D), the query offsets, the key lengths and the table. Returns a contiguous (T, H, D).
Attend = Callable[[Any, Tensor, Tensor, Tensor, Tensor], Tensor]


class Paged(Route):
    ops = FLASH_ATTN_OPS
    features = frozenset({
        Feature.VARLEN_Q, Feature.VARLEN_KV, Feature.PAGED, Feature.SEQUSED_K, Feature.CAUSAL, Feature.WINDOW,
        Feature.SINKS,
    })  # fmt: skip
    page_sizes: ClassVar[tuple[int, ...]]
    head_sizes: ClassVar[tuple[int, ...]]
    largest_group: ClassVar[int] = 16
    few_queries: ClassVar[int] = 1  # Up to this many, the kernel takes every sequence to have as many as the next.

    @abstractmethod
    def attention(self, request: Request, longest_query: int) -> Attend:
        """With a `longest_query` of 1, every sequence has exactly one query and at least one key."""

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from unless_ordinary(signature)
        if signature.page_size not in self.page_sizes:
            yield f"needs a page_table with pages of {_spelled(self.page_sizes)}"
        if signature.dim != signature.dim_v or signature.dim not in self.head_sizes:
            yield f"head sizes {signature.dim}/{signature.dim_v} are not both {_spelled(self.head_sizes)}"
        if signature.heads > signature.kv_heads * self.largest_group:
            yield f"takes at most {self.largest_group} heads for each KV head"
        if Feature.CAUSAL not in signature.features:
            yield "is always causal"
        yield from cache_refusals(signature)

    def launcher(self, request: Request) -> Kernel:
        clear = rows.empty_row_clearer(request)
        if rows.has_few_queries(request, self.few_queries):
            attend, offsets = self.attention(request, 1), rows.one_query_each(request)
            keys: operands.Getter = rows.spreader(request, least_keys=1)
        else:
            attend, offsets = self.attention(request, operands.longest_query(request)), operands.query_offsets(request)
            lengths, table = operands.key_lengths(request), operands.whole_rows(request)

            def keys(each: Request) -> tuple[Tensor, Tensor]:
                return lengths(each), table(each).contiguous()

        def launch(each: Any) -> tuple[Tensor, None]:
            return clear(each, attend(each, each.q.flatten(0, -3).contiguous(), offsets(each), *keys(each))), None

        return operands.with_varlen_queries(launch, request)


def _spelled(sizes: Collection[int]) -> str:
    return " or ".join(map(str, sizes))


def cache_refusals(signature: Signature) -> Iterator[str]:
    if not (signature.aligned and signature.contiguous_kv):
        yield "needs contiguous caches, and all aligned to 16 bytes"
    if signature.huge_batch:
        yield "takes at most 65,535 sequences"
    if not signature.single_descales:
        yield "takes one value for each descale"
    if signature.features & DESCALE_FEATURES and Feature.FP8_KV not in signature.features:
        yield "takes descales only with an FP8 cache"


def fp8_cache_refusals(signature: Signature, cache_dtypes: Collection[torch.dtype]) -> Iterator[str]:
    """For kernels that take q in the cache's type, or a 16-bit q on a cache in one of these."""
    if signature.kv_dtype not in cache_dtypes or signature.q_dtype not in HALF_DTYPES:
        yield from dtype_refusals(signature)


def descale_values(request: Request) -> Callable[[Request], list[Tensor]]:
    """The descales of q, k and v, each as one element. 1 stands for one that is not given."""
    device = request.query.device
    one = operands.Constant(lambda: torch.ones(1, dtype=torch.float32, device=device), device)
    return lambda each: [
        one() if given is None else given.as_strided((1,), (1,))
        for given in (each.q_descale, each.k_descale, each.v_descale)
    ]


def workspace(size: int, device: torch.device) -> operands.Constant[Tensor]:
    """Zeros at first, as kernels that keep counters in it need."""
    return operands.Constant(lambda: torch.zeros(size, dtype=torch.uint8, device=device), device)
