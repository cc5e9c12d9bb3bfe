"""The last resort: the whole API in plain torch, on any device, in memory that is linear in length."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from attn_hal.fallbacks.reference import append, dense, sparse
from attn_hal.fallbacks.reference.merge import merge
from attn_hal.hal.devices import is_capturing
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.ops import SPARSE_OPS, Op, Request, Signature
from attn_hal.hal.provider import Kernel, Provider, unsupported


class TorchProvider(Provider):
    name = "torch"
    ops = frozenset({Op.KVCACHE, Op.VARLEN, Op.MLA, Op.SPARSE_DECODE, Op.SPARSE_PREFILL, Op.MERGE})
    features = dense.FEATURES | append.FEATURES | sparse.FEATURES
    checks_indices = True

    def version(self) -> str:
        return str(torch.__version__)

    def refusals(self, signature: Signature) -> list[str]:
        listed = sparse.FEATURES if signature.op in SPARSE_OPS else dense.FEATURES | append.FEATURES
        return unsupported((signature.features & self.features) - listed)

    def bind(self, signature: Signature) -> Kernel:
        return merge if signature.op is Op.MERGE else attend


def attend(request: Request) -> tuple[Any, ...]:
    """Serve any attention request."""
    device = request.query.device
    if device.type == "meta":
        statistics = [request.new_lse() for _ in range(1 + (request.op is Op.SPARSE_PREFILL))]
        return request.new_out(), *statistics
    if is_capturing(device):
        raise UnsupportedError(
            f"The torch provider can't serve {request.op.value} during graph capture, since it reads lengths on the "
            "host. Install the Triton that matches your torch (pip install triton), or a vendor package such as "
            "flash-attn or sgl-kernel, and use bf16 or fp16. `attn-hal doctor` says what is missing."
        )
    with full_precision(device):
        if request.op in SPARSE_OPS:
            return sparse.attend_sparse(request)
        return dense.attend_dense(append.apply_append(request))


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Turns autocast off, which would round the scores to 16 bits."""
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if casting else nullcontext()
