"""The last resort: the whole API in plain torch, on any device, in memory that is linear in length."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from attn_hal.fallbacks.reference import append, dense, indexer, sparse
from attn_hal.fallbacks.reference.merge import merge
from attn_hal.hal.devices import is_capturing
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.ops import INDEXER_OPS, SPARSE_OPS, Op, Request, Signature, TopkRequest
from attn_hal.hal.provider import Kernel, Provider, unsupported
from attn_hal.hal.ranges import IndexerRequest, check_ranges


class TorchProvider(Provider):
    name = "torch"
    ops = frozenset({Op.KVCACHE, Op.VARLEN, Op.MLA, Op.SPARSE_DECODE, Op.SPARSE_PREFILL, Op.MERGE}) | INDEXER_OPS
    features = dense.FEATURES | append.FEATURES | sparse.FEATURES | indexer.FEATURES
    checks_indices = True

    def version(self) -> str:
        return str(torch.__version__)

    def refusals(self, signature: Signature) -> list[str]:
        if signature.op in INDEXER_OPS:
            return []
        listed = sparse.FEATURES if signature.op in SPARSE_OPS else dense.FEATURES | append.FEATURES
        return unsupported((signature.features & self.features) - listed)

    def bind(self, signature: Signature) -> Kernel:
        if signature.op in INDEXER_OPS:
            return index
        return merge if signature.op is Op.MERGE else attend


def attend(request: Request) -> tuple[Any, ...]:
    """Serve any attention request."""
    device = request.query.device
    if device.type == "meta":
        statistics = [request.new_lse() for _ in range(1 + (request.op is Op.SPARSE_PREFILL))]
        return request.new_out(), *statistics
    _refuse_capture(request.op, device)
    with full_precision(device):
        if request.op in SPARSE_OPS:
            return sparse.attend_sparse(request)
        return dense.attend_dense(append.apply_append(request))


def index(request: IndexerRequest) -> tuple[Any, ...]:
    """Serve the indexer's logits or its top-k."""
    device = request[0].device
    if device.type != "meta":
        _refuse_capture(request.op, device)
        check_ranges(request)
        with full_precision(device):
            indexer.fill_topk(request) if isinstance(request, TopkRequest) else indexer.fill_logits(request)
    return request.results if isinstance(request, TopkRequest) else (request.logits,)


def _refuse_capture(op: Op, device: torch.device) -> None:
    if is_capturing(device):
        raise UnsupportedError(
            f"The torch provider can't serve {op.value} during graph capture, since it reads lengths on the "
            "host. Install the Triton that matches your torch (pip install triton), or a vendor package such as "
            "flash-attn or sgl-kernel, and use bf16 or fp16. `attn-hal doctor` says what is missing."
        )


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Turns autocast off, which would round the scores to 16 bits."""
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if casting else nullcontext()
