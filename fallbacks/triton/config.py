"""What an attention kernel is compiled for, from a signature: its constants and its argument types."""

from typing import Any

import torch

from attn_hal.fallbacks.triton.common.arguments import ExtraSizes, KernelConfig, Pointers, Schedule, Sizes, Tile
from attn_hal.fallbacks.triton.program import Program, pointer_type
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.ops import FLASH_MLA_OPS, SPARSE_OPS, Feature, Op, Signature
from attn_hal.hal.tensors import FP8_DTYPES

_DESCALED = {Feature.FP8_KV, Feature.Q_DESCALE, Feature.K_DESCALE, Feature.V_DESCALE}
_BY_POSITION = {Feature.WINDOW, Feature.CHUNK, Feature.LEFTPAD, Feature.ALIBI, Feature.MM_PREFIX}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded(size: int, least: int = 16) -> int:
    """The next power of two; a matrix product needs at least 16."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def fp8_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.float8_") if dtype in FP8_DTYPES else ""


def has_qv(signature: Signature) -> bool:
    """Whether V takes part in the scores."""
    return signature.op in FLASH_MLA_OPS or Feature.QV in signature.features


def score_spans(signature: Signature) -> tuple[int, int, int]:
    """The width of q·k apart from V's columns, and the one or two powers of two that cover it."""
    dim = signature.dim - signature.dim_v * (signature.op in FLASH_MLA_OPS)
    if dim == 0:
        return 0, 0, 0
    head = padded(dim) // 2
    if head < 16 or padded(dim - head) == head:
        return dim, padded(dim), 0
    return dim, head, padded(dim - head)


def shares_prefixes(signature: Signature) -> bool:
    """Whether it is asked for, and every query of a sequence sees its first keys alike."""
    return bool(signature.shares_prefixes) and not signature.features & _BY_POSITION


def in_one_split(signature: Signature) -> bool:
    """Batch-invariant mode splits keys in a way of its own, whatever `num_splits` is."""
    return signature.single_split and Feature.BATCH_INVARIANT not in signature.features


def config_of(signature: Signature, target: Target, tile: Tile) -> KernelConfig:
    uses, mla = signature.features.__contains__, signature.op in FLASH_MLA_OPS
    sparse, descaled = signature.op in SPARSE_OPS, bool(signature.features & _DESCALED)
    dim, dim_head, dim_tail = score_spans(signature)
    return KernelConfig(
        tile=tile,
        heads=signature.heads,
        kv_heads=signature.kv_heads,
        group=signature.heads // signature.kv_heads,
        dim=dim,
        score_offset=signature.dim_v * mla,
        dim_head=dim_head,
        dim_tail=dim_tail,
        dim_v=signature.dim_v,
        dim_v_padded=padded(signature.dim_v),
        page_size=signature.page_size or int(sparse),
        q_fp8=fp8_name(signature.q_dtype),
        kv_fp8=fp8_name(signature.kv_dtype) if uses(Feature.FP8_KV) else "",
        converts_e4m3fn=target.converts_e4m3fn,
        packed_tokens=uses(Feature.PACKED_FP8_KV),
        v4_tokens=uses(Feature.V4_KV),
        has_extra_cache=uses(Feature.EXTRA_CACHE),
        has_qv=has_qv(signature),
        sparse=sparse,
        varlen_q=uses(Feature.VARLEN_Q),
        varlen_k=uses(Feature.VARLEN_KV),
        has_seqused_q=uses(Feature.SEQUSED_Q),
        has_seqused_k=(uses(Feature.SEQUSED_K) and not signature.uniform_length) or uses(Feature.TOPK_LENGTH),
        has_batch_idx=uses(Feature.BATCH_IDX),
        has_leftpad=uses(Feature.LEFTPAD),
        descaled=descaled,
        one_scale=mla or not (descaled and uses(Feature.QV)),
        has_sinks=uses(Feature.SINKS),
        has_softcap=uses(Feature.SOFTCAP),
        has_spans=uses(Feature.MM_PREFIX),
        large_softcap=signature.large_softcap,
        has_alibi=uses(Feature.ALIBI),
        positive_scale=uses(Feature.SOFTCAP) or (signature.plain_scale and not descaled),
        has_left_edge=uses(Feature.WINDOW) or uses(Feature.CHUNK),
        chunked=uses(Feature.CHUNK),
        has_max_logits=signature.op is Op.SPARSE_PREFILL,
        v_in_k=mla,
        empty_lse_sign=1 if signature.empty_lse > 0 else -1,
        sinks_in_lse=signature.sinks_in_lse,
        log2_lse=uses(Feature.LOG2),
        batch_invariant=uses(Feature.BATCH_INVARIANT),
        single_split=in_one_split(signature),
        shares_prefixes=shares_prefixes(signature),
        ptx=target.backend == "cuda",
        has_fine_tanh=target.has_fine_tanh,
        dependent_launch=target.dependent_launch,
    )


def argument_types(signature: Signature) -> tuple[Pointers, Sizes]:
    def strides(dtype: torch.dtype) -> tuple[str, ...]:
        multiple = f":{16 // dtype.itemsize}" * signature.aligned
        return (("i64" if signature.wide_strides else "i32") + multiple,) * 3

    q, kv = pointer_type(signature.q_dtype, signature.aligned), pointer_type(signature.kv_dtype, signature.aligned)
    sinks = pointer_type(signature.sinks_dtype or torch.float32)
    out = pointer_type(torch.bfloat16 if signature.q_dtype in FP8_DTYPES else signature.q_dtype, aligned=True)
    pointers = dict.fromkeys(Pointers._fields, "*i32")
    pointers |= dict.fromkeys(("q_descale", "k_descale", "v_descale", "alibi_slopes", "lse", "max_logits"), "*fp32")
    pointers |= {"q": q, "qv": q, "k": kv, "v": kv, "extra_k": kv, "sinks": sinks, "out": out, "scratch": "*fp32:16"}
    sizes: dict[str, Any] = dict.fromkeys(Sizes._fields, "i32")
    sizes |= zip(Sizes._fields, strides(signature.q_dtype) * 2 + strides(signature.kv_dtype) * 2, strict=False)
    sizes |= {"table_batch": "i64", "scale": "fp32", "softcap": "fp32", "descale_strides": ("i32",) * 6}
    sizes["spans"], sizes["extra"] = ("i32",) * 4, ExtraSizes("i64:16", "i64", *["i32"] * 4)
    sizes["schedule"] = Schedule(*["i32"] * len(Schedule._fields))._replace(partials_at="i32:16")
    return Pointers(**pointers), Sizes(**sizes)


def attention_program(function: Any, signature: Signature, target: Target, tile: Tile) -> Program:
    arguments = *argument_types(signature), config_of(signature, target, tile)
    return Program(function, arguments, tile.warps, tile.stages, tile.registers, target.dependent_launch)
