"""The structs and codes of csrc/call.h and csrc/sparse_calls.h."""

import ctypes
from enum import IntEnum
from typing import Any

import torch

# The request's tensors whose addresses a call passes, in the struct's order.
ADDRESSED = (
    *("q", "k", "v", "qv", "q_descale", "k_descale", "v_descale", "sinks", "page_table", "seqused_k"),
    *("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "cache_batch_idx", "cache_leftpad", "indices", "topk_length"),
    *("alibi_slopes", "mm_prefix_range"),
)
MERGE_ADDRESSED = ("v_a", "s_a", "v_b", "s_b", "v_merged", "s_merged")

ISAS = ("generic", "neon", "avx2", "avx512", "amx")
FORMATS = {
    torch.bfloat16: 0,
    torch.float16: 1,
    torch.float32: 2,
    torch.float8_e4m3fn: 3,
    torch.float8_e4m3fnuz: 4,
    torch.float8_e5m2: 5,
    torch.float8_e5m2fnuz: 6,
}
PACKED_TOKEN_FORMAT = 7
SCALES = {"float32": 1, "e8m0": 2, "e4m3": 3}


class Status(IntEnum):
    OK = 0
    BAD_INDEX = 1
    OUT_OF_MEMORY = 2


def _each(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


def _strides_of(*names: str) -> list[tuple[str, Any]]:
    return [(f"{name}_strides", ctypes.c_int64 * 3) for name in names]


class Pool(ctypes.Structure):
    _fields_ = _each(ctypes.c_void_p, "torch_parallel_for", "gomp_parallel")


class Call(ctypes.Structure):
    _fields_ = (
        *_each(ctypes.c_void_p, "out", "lse", "max_logits", *ADDRESSED),
        ("threads", ctypes.c_int64),
        ("pool", Pool),
        *_each(ctypes.c_int64, "isa", "q_format", "kv_format", "out_format", "sinks_format"),
        *_strides_of("q", "k", "v", "qv", "out", "lse", "indices", "q_descale", "k_descale", "v_descale"),
        *_strides_of("alibi_slopes", "mm_prefix_range"),
        *_each(ctypes.c_int64, "ranges", "span_left"),
        *_each(ctypes.c_int64, "batch", "heads", "kv_heads", "dim", "dim_qv", "dim_v", "queries", "cache_rows"),
        *_each(ctypes.c_int64, "capacity", "uniform_length", "pages", "page_size", "table_stride", "topk"),
        *_each(ctypes.c_int64, "window_left", "window_right", "chunk", "v_in_k", "sinks_in_lse", "invariant"),
        ("shares_prefixes", ctypes.c_int64),
        *_each(ctypes.c_double, "scale", "softcap", "empty_lse", "lse_unit"),
    )


class MergeCall(ctypes.Structure):
    _fields_ = (
        ("threads", ctypes.c_int64),
        *_each(ctypes.c_void_p, *MERGE_ADDRESSED),
        ("pool", Pool),
        *_each(ctypes.c_int64, "isa", "v_format", "s_a_format", "s_b_format", "s_merged_format"),
        *_strides_of(*MERGE_ADDRESSED),
        *_each(ctypes.c_int64, "tokens", "heads", "dim"),
        ("lse_unit", ctypes.c_double),
    )


_TEAM = ("threads", ctypes.c_int64), ("pool", Pool)


class LogitsCall(ctypes.Structure):
    _fields_ = (
        *_TEAM,
        ("isa", ctypes.c_int64),
        *_each(ctypes.c_void_p, "q", "k", "k_scales", "weights", "ends", "starts", "page_table", "logits"),
        *_strides_of("q", "ends"),
        *_each(ctypes.c_int64, "k_stride", "weights_stride", "table_stride", "logits_stride", "logits_format"),
        *_each(ctypes.c_int64, "batch", "queries", "heads", "dim", "keys", "page_size", "relative"),
    )


class TopkCall(ctypes.Structure):
    _fields_ = (
        *_TEAM,
        *_each(ctypes.c_void_p, "scores", "lengths", "row_starts", "page_table", "row_to_batch", "offsets", "out"),
        *_each(ctypes.c_int64, "scores_stride", "table_stride", "out_stride", "out_step", "rows", "k", "page_size"),
    )


class TokenSource(ctypes.Structure):
    _fields_ = (
        *_each(ctypes.c_void_p, "cache", "indices", "lengths"),
        *_strides_of("indices"),
        *_each(ctypes.c_int64, "topk", "slots", "page_size", "page_stride", "data_step", "first_scale", "scale_step"),
        *_each(ctypes.c_int64, "latent", "group", "rope", "rope_offset", "is_e2m1"),
        *_each(ctypes.c_int64, "value_format", "rope_format", "scale"),
    )


class GatherCall(ctypes.Structure):
    _fields_ = (
        *_TEAM,
        ("isa", ctypes.c_int64),
        *_each(ctypes.c_void_p, "keys", "slots", "lengths"),
        *_each(ctypes.c_int64, "keys_format", "batch", "queries", "dim"),
        ("sources", TokenSource * 2),
    )


_VERSION = 5
# What `attn_hal_abi` returns from a build that agrees with this file.
FINGERPRINT = _VERSION << 32 | ctypes.sizeof(Call) << 16 | ctypes.sizeof(MergeCall)
