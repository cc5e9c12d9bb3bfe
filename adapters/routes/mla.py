"""FlashMLA. Its releases and forks share names but not signatures, so the signatures tell them apart."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from attn_hal.adapters import operands, repack
from attn_hal.adapters.base import HALF_DTYPES, Route, dtype_refusals
from attn_hal.adapters.functions import entry_point, parameters, taking
from attn_hal.adapters.packages import Unusable
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import FLASH_MLA_OPS, Feature, Op, Request, Signature
from attn_hal.hal.provider import Kernel

_PAGE_SIZE = 64
_DECODE = ("q", "k_cache", "block_table", "cache_seqlens", "head_dim_v", "tile_scheduler_metadata", "num_splits")
_SPARSE_HEADS = (64, 128)
_TOPK_STEPS = {Op.SPARSE_DECODE: 64, Op.SPARSE_PREFILL: 128}
_HYGON_FP8_NAMES = {torch.float8_e5m2: "fp8_e5m2"}


class FlashMla(Route):
    label = "FlashMLA"
    ops = FLASH_MLA_OPS
    families: ClassVar[tuple[str, ...]] = ("sm90", "sm100")
    features = frozenset({
        Feature.PAGED, Feature.SEQUSED_K, Feature.CAUSAL, Feature.LSE, Feature.LOG2, Feature.SINKS,
        Feature.TOPK_LENGTH, Feature.PACKED_FP8_KV, Feature.FP8_KV, Feature.K_DESCALE,
        Feature.V4_KV, Feature.EXTRA_CACHE, Feature.EXTRA_TOPK_LENGTH,
    })  # fmt: skip
    always_log2: ClassVar[bool] = False  # whether sparse prefill stayed in base 2 after it gained attn_sink

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._function, self._planner = functools.cache(self._find), functools.cache(self._find_planner)
        takes = parameters(getattr(self.module, "flash_mla_with_kvcache", None))
        # vLLM's fork has the new keyword too, but kept the old kernels; `out` is its own.
        if "enable_batch_invariant" in takes and "use_legacy" not in takes and "out" not in takes:
            raise Unusable("this release has dropped dense decode, head size 576 and the 656-byte cache")

    def _find(self, op: Op, quantized: bool = False) -> Callable[..., Any]:
        """One function at a time, so that a missing name costs only its own calls."""
        name = "flash_mla_with_kvcache"
        keywords: tuple[str, ...] = (*_DECODE, "softmax_scale", "causal")
        if op is Op.SPARSE_PREFILL:
            old_name = hasattr(self.module, "flash_mla_sparse_prefill")
            name = "flash_mla_sparse_prefill" if old_name else "flash_mla_sparse_fwd"
            keywords = ("q", "kv", "indices", "sm_scale", "d_v")
        elif op is Op.SPARSE_DECODE:
            keywords += ("is_fp8_kvcache", "indices")
        elif quantized:
            name, keywords = f"{name}_quantization", (*keywords, "k_scale", "kv_cache_dtype")
        return entry_point(self.module, name, *keywords)

    def _find_planner(self, quantized: bool = False) -> tuple[Callable[..., Any], int]:
        """The function that plans a decode, and how many arguments it takes: none where the plan is an object."""
        hygon = "get_mla_decoding_metadata_dense_fp8"  # Its FP8 kernels kept the tensors when the others dropped them.
        use_hygon = hasattr(self.module, hygon) and (quantized or not hasattr(self.module, "get_mla_metadata"))
        function = entry_point(self.module, hygon if use_hygon else "get_mla_metadata")
        try:
            inspect.signature(function).bind()
        except TypeError:
            return function, len(parameters(function))
        return function, 0

    def refusals(self, signature: Signature) -> Iterator[str]:
        if Feature.V4_KV in signature.features:
            yield from self._v4_refusals(signature)
            return
        if Feature.EXTRA_CACHE in signature.features:
            yield "takes extra_k_cache only in the V4 format"
        if (signature.dim, signature.dim_v, signature.kv_heads) != (576, 512, 1):
            yield "takes only head sizes 576/512 and one KV head"
        if signature.page_size not in (None, _PAGE_SIZE):
            yield f"page size {signature.page_size} is not {_PAGE_SIZE}"
        if not signature.aligned:
            yield "needs q and the cache aligned to 16 bytes"
        if signature.op is not Op.SPARSE_PREFILL:
            self._planner()  # A release without one is passed over now, and does not fail at its first call.
            if signature.large_batch:
                yield "plans for at most 4,096 sequences"
        yield from self._dense_refusals(signature) if signature.op is Op.MLA else self._sparse_refusals(signature)

    def _dense_refusals(self, signature: Signature) -> Iterator[str]:
        dcu, features = self.device.kind == "dcu", signature.features
        if self.device.family == "sm100":
            yield "has no dense decode on SM100"
        if Feature.SINKS in features:
            yield "takes attn_sink only with indices"
        if dcu and (signature.wide_offsets or not signature.contiguous_kv):
            yield "is not known to be right on a sliced cache, or on offsets past 2**31"
        quantized = dcu and Feature.FP8_KV in features
        self._function(Op.MLA, quantized)
        if not quantized:
            yield from dtype_refusals(signature)
            if Feature.K_DESCALE in features and Feature.FP8_KV not in features:
                yield "ignores descale_k on a 16-bit cache"
        elif signature.kv_dtype not in _HYGON_FP8_NAMES:
            yield f"would decode {signature.kv_dtype} as torch.float8_e5m2"
        elif signature.q_dtype not in HALF_DTYPES:
            yield f"q is {signature.q_dtype}, not a 16-bit type"

    def _sparse_refusals(self, signature: Signature) -> Iterator[str]:
        op, features = signature.op, signature.features
        takes = parameters(self._function(op))
        if op is Op.SPARSE_PREFILL:
            yield from dtype_refusals(signature, (torch.bfloat16,))
        elif signature.q_dtype != torch.bfloat16 or Feature.PACKED_FP8_KV not in features:
            yield "takes only a bfloat16 q on the 656-byte cache"
        if Feature.K_DESCALE in features:
            yield "ignores descale_k with indices"
        if op is Op.SPARSE_DECODE and not signature.contiguous_kv:
            yield "needs a contiguous cache"
        if signature.heads not in _SPARSE_HEADS:
            yield f"has {signature.heads} heads, not 64 or 128"
        if (signature.topk or 0) % _TOPK_STEPS[op]:
            yield f"topk {signature.topk} is not a multiple of {_TOPK_STEPS[op]}"
        if Feature.SINKS in features and "attn_sink" not in takes:
            yield "this release takes no attn_sink"
        # Decode asserts on it with the 656-byte cache, and SM100's prefill reads the keys that it leaves out.
        right_with_lengths = op is Op.SPARSE_PREFILL and self.device.family == "sm90" and "topk_length" in takes
        if Feature.TOPK_LENGTH in features and not right_with_lengths:
            yield "takes topk_length only in sparse prefill on SM90, and not in every release"

    def _v4_refusals(self, signature: Signature) -> Iterator[str]:
        if self.device.family != "sm90":
            yield "is known to be right on the V4 cache only on SM90"
        if "extra_k_cache" not in parameters(self._function(signature.op)) or self._planner()[1]:
            yield "this release has no V4 cache"
        if signature.q_dtype != torch.bfloat16 or signature.heads not in _SPARSE_HEADS:
            yield "takes only a bfloat16 q with 64 or 128 heads"
        if Feature.K_DESCALE in signature.features:
            yield "ignores descale_k with indices"
        if not signature.aligned:
            yield "needs q and the caches aligned to 16 bytes, and pages a multiple of 576 bytes apart"
        if any((topk or 0) % _TOPK_STEPS[signature.op] for topk in (signature.topk, signature.extra_topk)):
            yield f"needs each topk to be a multiple of {_TOPK_STEPS[signature.op]}"
        if signature.large_batch:
            yield "plans for at most 4,096 sequences"

    def launcher(self, request: Request) -> Kernel:
        if request.op is Op.MLA:
            return self._dense(request)
        return self._sparse_decode(request) if request.op is Op.SPARSE_DECODE else self._sparse_prefill(request)

    def _dense(self, request: Request) -> Kernel:
        fp8_name = _HYGON_FP8_NAMES.get(request.cache.dtype)
        (make_plan, arity), (_, queries, heads, _) = self._planner(fp8_name is not None), request.query.shape
        sizes = (queries * heads, 1, heads)[: arity - 1]
        scale, causal, device = request.scale, bool(request.causal), request.query.device
        names: tuple[str, ...] = _DECODE
        options: dict[str, Any] = {"softmax_scale": scale, "causal": causal}
        if fp8_name is not None:
            names, options = (*names, "k_scale"), options | {"kv_cache_dtype": fp8_name}
        function = self._function(Op.MLA, fp8_name is not None)
        fills_out, rows = _fills_out(request, function), (request.batch, 1, queries * heads, 512)
        decode = _caller(function, (*names, "out") if fills_out else names, **options)
        one = operands.Constant(lambda: torch.ones(1, dtype=torch.float32, device=device), device)

        def launch(each: Any) -> tuple[Any, ...]:
            # The caller's plan may be anybody's, or for other lengths.
            plan, splits = make_plan(each.seqused_k, *sizes) if arity else make_plan()
            rest = []
            if fp8_name is not None:
                rest.append(one() if each.k_descale is None else each.k_descale.as_strided((1,), (1,)))
            if fills_out:  # The kernel wants it by KV head, whatever its docstring says.
                rest.append(each.out.view(rows))
            out, lse = decode(each.q, each.k, each.page_table, each.seqused_k, 512, plan, splits, *rest)
            return each.out if fills_out else out.contiguous(), lse

        return launch

    def _sparse_decode(self, request: Request) -> Kernel:
        assert request.indices is not None
        (make_plan, arity), (batch, queries, heads, _) = self._planner(), request.query.shape
        topk, device = request.indices.shape[-1], request.query.device

        def plan() -> tuple[Any, ...]:
            """It depends on the shapes alone. Older releases want a table and lengths, and read neither."""
            lengths = torch.full((batch,), topk, dtype=torch.int32, device=device) if arity else None
            schedule, splits = make_plan(lengths, queries * heads, 1, heads, True, topk) if arity else make_plan()
            table = None if lengths is None else lengths.unsqueeze(1)
            return table, lengths, 512, schedule, splits

        # With lengths, a plan depends on their values too.
        has_lengths = request.topk_length is not None or request.extra_topk_length is not None
        planned, cleaned = plan if has_lengths else operands.Constant(plan, device), repack.index_cleaner(request)
        options = {"softmax_scale": request.scale, "causal": False, "is_fp8_kvcache": True}
        function = self._function(Op.SPARSE_DECODE)
        names, extras = _sparse_extras(request, function)
        decode = _caller(function, (*_DECODE, "indices", *names), **options)

        def launch(each: Any) -> tuple[Any, ...]:
            out, lse = decode(each.q, each.k, *planned(), cleaned(each.indices), *extras(each))
            return out, lse

        return launch

    def _sparse_prefill(self, request: Request) -> Kernel:
        assert request.indices is not None
        function = self._function(Op.SPARSE_PREFILL)
        names, extras = _sparse_extras(request, function)
        prefill = _caller(function, ("q", "kv", "indices", *names), sm_scale=request.scale, d_v=512)
        gives_log2 = self.always_log2 or "attn_sink" not in parameters(function)
        factor = math.log(2) ** (gives_log2 - request.log2_lse)
        in_place = request.indices.is_contiguous() and request.indices.data_ptr() % 16 == 0

        def launch(each: Request) -> tuple[Any, ...]:
            assert each.indices is not None
            indices = each.indices if in_place else each.indices.clone(memory_format=torch.contiguous_format)
            out, max_logits, lse = prefill(each.q, each.k, indices, *extras(each))
            if gives_log2:  # Those releases also give an empty row -inf.
                lse = lse.nan_to_num_(math.nan, math.inf, math.inf)
            return (out, max_logits, lse) if factor == 1 else (out, max_logits.mul_(factor), lse.mul_(factor))

        return launch


def _caller(function: Callable[..., Any], names: tuple[str, ...], **fixed: Any) -> Callable[..., Any]:
    legacy = {"use_legacy": True} if "use_legacy" in parameters(function) else {}
    return taking(function, names, **fixed, **legacy)


def _fills_out(request: Request, function: Callable[..., Any]) -> bool:
    return request.has_plain_out and "out" in parameters(function)


def _sparse_extras(request: Request, function: Callable[..., Any]) -> tuple[list[str], operands.Getter]:
    """The names and values of only the arguments in use, since older releases take none of them."""
    topk = 0 if request.indices is None else request.indices.shape[-1]
    getters: dict[str, operands.Getter] = {}
    if request.sinks is not None:
        getters["attn_sink"] = lambda each: each.sinks.float()
    if request.topk_length is not None:
        getters["topk_length"] = lambda each: each.topk_length.clamp(0, topk)
    if request.extra_indices is not None:
        cleaned, extra_topk = repack.index_cleaner(request.parts[1]), request.extra_indices.shape[-1]
        getters["extra_k_cache"] = lambda each: each.extra_k
        getters["extra_indices_in_kvcache"] = lambda each: cleaned(each.extra_indices)
        if request.extra_topk_length is not None:
            getters["extra_topk_length"] = lambda each: each.extra_topk_length.clamp(0, extra_topk)
    if _fills_out(request, function):
        getters["out"] = lambda each: each.out
    return list(getters), (lambda each: [get(each) for get in getters.values()]) if getters else lambda each: ()
