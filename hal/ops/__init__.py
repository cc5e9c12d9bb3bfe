"""The operations. Each is declared once, and its validation, signature, keys and torch op follow from that."""

from dataclasses import replace

from attn_hal.hal.ops.attention import KVCACHE, MLA, VARLEN, Feature, Request
from attn_hal.hal.ops.indexer import LOGITS, PAGED_LOGITS, TOPK, LogitsRequest, TopkRequest
from attn_hal.hal.ops.merge import MERGE, MERGE_TENSORS, MergeRequest
from attn_hal.hal.ops.signature import FLASH_ATTN_OPS, FLASH_MLA_OPS, INDEXER_OPS, SPARSE_OPS, Op, Signature
from attn_hal.hal.ops.sparse import SPARSE_DECODE, SPARSE_PREFILL
from attn_hal.hal.settings import settings

__all__ = [
    "FLASH_ATTN_OPS", "FLASH_MLA_OPS", "INDEXER_OPS", "MERGE_TENSORS", "OPERATIONS", "SPARSE_OPS", "AnyRequest",
    "Feature", "LogitsRequest", "MergeRequest", "Op", "Request", "Signature", "TopkRequest", "signature_of",
]  # fmt: skip

AnyRequest = Request | MergeRequest | LogitsRequest | TopkRequest
OPERATIONS = {
    each.op: each for each in (KVCACHE, VARLEN, MLA, SPARSE_DECODE, SPARSE_PREFILL, MERGE, LOGITS, PAGED_LOGITS, TOPK)
}


def signature_of(request: AnyRequest, batch_invariant: bool = False) -> Signature:
    """The signature of a validated request."""
    signature = OPERATIONS[request.op].signature(request)
    if batch_invariant:
        return replace(signature, features=signature.features | {Feature.BATCH_INVARIANT})
    # Reading a prefix together makes a row's bits depend on the rest of the batch.
    apart = signature.single_split or Feature.BATCH_INVARIANT in signature.features
    if apart or Feature.PAGED not in signature.features or signature.op not in (*FLASH_ATTN_OPS, Op.MLA):
        return signature
    return replace(signature, shares_prefixes=settings().shared_prefix)
