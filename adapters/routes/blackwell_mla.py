"""The dense MLA decode kernels for SM100: what they share, and CUTLASS's, as vLLM builds it."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import Route, dtype_refusals, unless_ordinary
from attn_hal.adapters.functions import entry_point
from attn_hal.adapters.packages import Unusable
from attn_hal.adapters.routes.paged import cache_refusals
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Op, Request, Signature
from attn_hal.hal.provider import Kernel

LATENT, ROPE = 512, 64
_TILE = 128
_CUTLASS_HEADS = 128
# Takes the request and its table. Returns the output, and an LSE of shape (B, Sq, H) in base e.
Decode = Callable[[Any, Tensor], tuple[Tensor, Tensor]]


class BlackwellMla(Route):
    ops = frozenset({Op.MLA})
    families = ("sm100",)
    features = frozenset({Feature.PAGED, Feature.SEQUSED_K, Feature.CAUSAL, Feature.LSE})
    page_sizes: ClassVar[tuple[int, int]]

    @abstractmethod
    def decode(self, request: Request) -> Decode:
        """It may leave anything in a row that sees no key."""

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from unless_ordinary(signature)
        yield from cache_refusals(signature)
        if (signature.dim, signature.dim_v, signature.kv_heads) != (LATENT + ROPE, LATENT, 1):
            yield "takes only head sizes 576/512 and one KV head"
        if signature.page_size not in self.page_sizes:
            yield "needs pages of {} or {}".format(*self.page_sizes)

    def launcher(self, request: Request) -> Kernel:
        decode, table_of = self.decode(request), operands.whole_rows(request)
        queries, device = request.query.shape[1], request.query.device
        later = operands.Constant(lambda: torch.arange(queries - 1, -1, -1, device=device).view(-1, 1), device)
        padding = -table_of(request).shape[1] % (_TILE // request.cache.shape[1])  # It wants whole tiles of keys.

        def launch(each: Any) -> tuple[Tensor, Tensor]:
            table = table_of(each)
            out, lse = decode(each, torch.nn.functional.pad(table, (0, padding)) if padding else table.contiguous())
            empty = each.seqused_k.view(-1, 1, 1) <= later()
            lse = lse.masked_fill(empty, math.inf).transpose(1, 2).contiguous()
            return out.masked_fill_(empty.unsqueeze(-1), 0), lse

        return launch


class CutlassMla(BlackwellMla):
    label = "CUTLASS MLA"
    modules = ("vllm._custom_ops",)
    distributions = ("vllm",)
    page_sizes = (64, 128)

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._decode = entry_point(
            self.module, "sm100_cutlass_mla_decode", "out", "lse", "q_nope", "q_pe", "kv_c_and_k_pe_cache", "seq_lens",
            "page_table", "workspace", "scale", "num_kv_splits",
        )  # fmt: skip
        self._workspace_size = entry_point(self.module, "sm100_cutlass_mla_get_workspace_size")
        try:
            self._workspace_size(_TILE, 1, device.cores, -1)
        except (AttributeError, RuntimeError):
            raise Unusable("this build has no CUTLASS MLA") from None

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        yield from dtype_refusals(signature)
        if not signature.single_query or signature.heads > _CUTLASS_HEADS:
            yield f"takes one query token of at most {_CUTLASS_HEADS} heads for each sequence"

    def decode(self, request: Request) -> Decode:
        batch, _, heads, _ = request.query.shape
        size = self._workspace_size(operands.most_keys(request), batch, self.device.cores, -1)
        kernel = functools.partial(self._decode, scale=request.scale, num_kv_splits=-1)

        def run(each: Any, table: Tensor) -> tuple[Tensor, Tensor]:
            q = torch.nn.functional.pad(each.q[:, 0], (0, 0, 0, _CUTLASS_HEADS - heads)).contiguous()
            out, lse = q.new_empty((*q.shape[:2], LATENT)), q.new_empty(q.shape[:2], dtype=torch.float32)
            workspace = q.new_empty(size, dtype=torch.uint8)
            kernel(out, lse, q[..., :LATENT], q[..., LATENT:], each.k[:, :, 0], each.seqused_k, table, workspace)
            return out[:, None, :heads].contiguous(), lse[:, None, :heads]

        return run
