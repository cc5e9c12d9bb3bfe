"""The few compiled kernels that serve one signature, whatever the lengths and the batch size."""

from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any

from attn_hal.fallbacks.triton.common.arguments import Tile
from attn_hal.fallbacks.triton.config import attention_program, in_one_split, padded, shares_prefixes
from attn_hal.fallbacks.triton.cuda_launch import DESCRIPTORS_AT
from attn_hal.fallbacks.triton.parallel import side_by_side
from attn_hal.fallbacks.triton.portable import tiles
from attn_hal.fallbacks.triton.portable.attention import portable_attention
from attn_hal.fallbacks.triton.portable.combine import combine_splits
from attn_hal.fallbacks.triton.portable.find_prefixes import find_prefixes
from attn_hal.fallbacks.triton.portable.plan_queues import plan_queues
from attn_hal.fallbacks.triton.program import Launch, Program, compile_program, load_program
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal import profile
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.ops import Feature, Op, Signature


class Variant(IntEnum):
    CLUSTER = auto()
    FEW_ROWS = auto()
    SOME_ROWS = auto()
    MANY_ROWS = auto()
    PREFILL = auto()
    SHORT_TILES = auto()
    PLAN = auto()
    COMBINE_DEEP = auto()
    COMBINE_WIDE = auto()
    FIND_PREFIXES = auto()


_MAX_KERNELS = 8
_SPARE = Variant.SHORT_TILES, Variant.SOME_ROWS, Variant.CLUSTER


def _hopper_choice(variant: Variant, signature: Signature, target: Target) -> tuple[Any, Tile] | None:
    if not target.gluon:
        return None
    from attn_hal.fallbacks.triton import sm90

    choices = {Variant.CLUSTER: sm90.cluster_decode, Variant.FEW_ROWS: sm90.few_rows, Variant.MANY_ROWS: sm90.on_line}
    choices |= {Variant.SOME_ROWS: sm90.some_rows, Variant.SHORT_TILES: sm90.short_tiles}
    return choices.get(variant, sm90.prefill)(signature)


def variants_of(signature: Signature, target: Target, appends: bool = False) -> list[Variant]:
    variants = _useful_variants(signature, target)
    if len(variants) + appends > _MAX_KERNELS:  # The append kernel takes the place of the least missed.
        variants.remove(next(each for each in _SPARE if each in variants))
    return variants


def _useful_variants(signature: Signature, target: Target) -> list[Variant]:
    invariant = Feature.BATCH_INVARIANT in signature.features
    on_line = Variant.FEW_ROWS if signature.heads // signature.kv_heads <= tiles.FEW_ROWS else Variant.MANY_ROWS
    combiners = [Variant.COMBINE_WIDE] if invariant else [Variant.COMBINE_WIDE, Variant.COMBINE_DEEP]
    if signature.op is Op.SPARSE_PREFILL:
        return [on_line]
    if signature.op is Op.SPARSE_DECODE:
        in_clusters = not invariant and _hopper_choice(Variant.CLUSTER, signature, target)
        return [on_line, *combiners, *[Variant.CLUSTER] * bool(in_clusters)]
    if in_one_split(signature):
        return [Variant.PREFILL, Variant.PLAN]
    line = [on_line] if invariant or on_line is Variant.MANY_ROWS else [on_line, Variant.MANY_ROWS]
    if on_line is Variant.FEW_ROWS and _hopper_choice(Variant.CLUSTER, signature, target):
        line.append(Variant.CLUSTER)
    queued = [Variant.PREFILL, Variant.PLAN]
    if shares_prefixes(signature):
        queued.append(Variant.FIND_PREFIXES)
    elif not invariant:  # No signature has both of these.
        queued += [each for each in (Variant.SHORT_TILES, Variant.SOME_ROWS) if _hopper_choice(each, signature, target)]
    return [*line, *queued, *combiners]


def _preferred(variant: Variant, signature: Signature, target: Target) -> tuple[Any, Tile]:
    if variant in (Variant.PLAN, Variant.FIND_PREFIXES):
        function, threads = (plan_queues, 256) if variant is Variant.PLAN else (find_prefixes, 128)
        return function, Tile(1, 1, threads // target.warp_size, 1)
    if variant in (Variant.COMBINE_DEEP, Variant.COMBINE_WIDE):
        return combine_splits, tiles.combine_tile(signature, variant is Variant.COMBINE_DEEP)
    if choice := _hopper_choice(variant, signature, target):
        return choice
    rules = {Variant.PREFILL: tiles.prefill_tile, Variant.FEW_ROWS: tiles.few_rows_tile}
    tuned: dict[str, Any] = profile.for_layer(signature).tiles.get(variant.name.lower(), {})
    tile = replace(rules.get(variant, tiles.many_rows_tile)(signature, target), **tuned)
    # A profile's 0 leaves the registers to the compiler. An SM has 2048 for each of a warp's threads.
    return portable_attention, replace(tile, registers=min(tile.registers or 0, 2048 // tile.warps) or None)


def has_hopper_kernel(signature: Signature, target: Target) -> bool:
    return _hopper_choice(Variant.MANY_ROWS, signature, target) is not None


def program_for(variant: Variant, signature: Signature, target: Target) -> Program:
    """A variant's program, compiled, and shrunk if need be until it fits the target's shared memory."""
    function, preferred = _preferred(variant, signature, target)
    for tile in tiles.shrinking(preferred) if function is portable_attention else [preferred]:
        program = attention_program(function, signature, target, tile)
        if target.backend == "interpreter" or target.fits(compile_program(program, target)):
            return program
    raise UnsupportedError(f"No Triton kernel for {signature} fits in {target.shared_memory} bytes of shared memory")


@dataclass(frozen=True)
class LoadedKernel:
    launch: Launch
    tile: Tile
    capacity: int  # programs that the device runs at once
    descriptor_bytes: int

    def descriptor_floats(self, programs: int) -> int:
        """What its programs' TMA descriptors take of the scratch memory, from its start."""
        return (DESCRIPTORS_AT + programs * self.descriptor_bytes) // 4 if self.descriptor_bytes else 0


class Kernels(dict[Variant, LoadedKernel]):
    """A signature's kernels, each loaded when it is first asked for."""

    def __init__(self, signature: Signature, target: Target, appends: bool = False) -> None:
        self._signature, self._target, self.variants = signature, target, variants_of(signature, target, appends)
        self._deep_rows = 256 * target.num_sms // padded(signature.dim_v) * (Variant.COMBINE_DEEP in self.variants)
        self._clusters: dict[int, LoadedKernel] = {}

    def __missing__(self, variant: Variant) -> LoadedKernel:
        self[variant] = self._load(variant, 1)
        return self[variant]

    def _load(self, variant: Variant, cluster: int) -> LoadedKernel:
        program = program_for(variant, self._signature, self._target)
        loaded, tile = load_program(program, self._target, cluster), program.arguments[2].tile
        capacity = self._target.num_sms * min(loaded.resident, tile.resident)
        return LoadedKernel(loaded.launch, tile, capacity, loaded.descriptor_bytes)

    def preferred_tile(self, variant: Variant) -> Tile:
        """Without compiling, which may shrink it."""
        return _preferred(variant, self._signature, self._target)[1]

    def portable_tiles(self) -> dict[str, Tile]:
        """The tiles of the portable attention kernels loaded so far, under their names in a profile."""
        functions = {variant: _preferred(variant, self._signature, self._target)[0] for variant in self}
        return {each.name.lower(): self[each].tile for each in self if functions[each] is portable_attention}

    def load_all(self) -> None:
        side_by_side(self.__getitem__, self.variants)

    def in_clusters(self, size: int) -> LoadedKernel:
        if size not in self._clusters:
            self._clusters[size] = self._load(Variant.CLUSTER, size)
        return self._clusters[size]

    def combiner(self, rows: int, splits: int) -> LoadedKernel:
        """The combine kernel for this many rows in about this many splits each."""
        deep = splits > 8 and rows <= self._deep_rows
        return self[Variant.COMBINE_DEEP if deep else Variant.COMBINE_WIDE]
