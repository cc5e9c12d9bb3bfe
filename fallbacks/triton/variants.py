"""The few compiled kernels that serve one signature, whatever the lengths and the batch size."""

from dataclasses import replace
from enum import Enum, auto
from typing import Any

from attn_hal.fallbacks.triton.common.arguments import Tile
from attn_hal.fallbacks.triton.common.schedule import reset_tile_counter
from attn_hal.fallbacks.triton.config import attention_program
from attn_hal.fallbacks.triton.portable import tiles
from attn_hal.fallbacks.triton.portable.attention import portable_attention
from attn_hal.fallbacks.triton.portable.combine import combine_splits
from attn_hal.fallbacks.triton.program import Program, compile_program
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.request import Op
from attn_hal.hal.signature import Signature


class Variant(Enum):
    CLUSTER = auto()
    FEW_ROWS = auto()
    MANY_ROWS = auto()
    PREFILL = auto()
    RESET = auto()
    COMBINE_DEEP = auto()
    COMBINE_WIDE = auto()


def _hopper_choice(variant: Variant, signature: Signature, target: Target) -> tuple[Any, Tile] | None:
    if not target.gluon:
        return None
    from attn_hal.fallbacks.triton import sm90

    choices = {Variant.CLUSTER: sm90.cluster_decode, Variant.FEW_ROWS: sm90.few_rows, Variant.MANY_ROWS: sm90.many_rows}
    return choices.get(variant, sm90.prefill)(signature)


def variants_of(signature: Signature, target: Target) -> list[Variant]:
    if signature.op is Op.SPARSE_PREFILL:
        return [Variant.PREFILL, Variant.RESET]
    return [each for each in Variant if each is not Variant.CLUSTER or _hopper_choice(each, signature, target)]


def _preferred(variant: Variant, signature: Signature, target: Target) -> tuple[Any, Tile]:
    if variant is Variant.RESET:
        return reset_tile_counter, Tile(1, 1, 1, 1)
    if variant in (Variant.COMBINE_DEEP, Variant.COMBINE_WIDE):
        return combine_splits, tiles.combine_tile(signature, variant is Variant.COMBINE_DEEP)
    if choice := _hopper_choice(variant, signature, target):
        return choice
    if variant is Variant.PREFILL:
        return portable_attention, replace(tiles.prefill_tile(signature, target), splits=False)
    tile_for = tiles.few_rows_tile if variant is Variant.FEW_ROWS else tiles.many_rows_tile
    return portable_attention, tile_for(signature, target)


def program_for(variant: Variant, signature: Signature, target: Target) -> Program:
    """A variant's program, compiled, and shrunk if need be until it fits the target's shared memory."""
    function, preferred = _preferred(variant, signature, target)
    for tile in tiles.shrinking(preferred) if function is portable_attention else [preferred]:
        program = attention_program(function, signature, target, tile)
        if target.backend == "interpreter" or compile_program(program, target).metadata.shared <= target.shared_memory:
            return program
    raise UnsupportedError(f"No Triton kernel for {signature} fits in {target.shared_memory} bytes of shared memory")


def tile_of(program: Program) -> Tile:
    tile: Tile = program.arguments[2].tile
    return tile
