"""A million-token decode and a 128k-token prefill on a GPU: right, and in memory that is linear in length."""

import itertools
from collections.abc import Callable, Iterator

import torch
import typer
from torch import Tensor

import attn_hal
from attn_hal.conformance import Call, compare, oracle
from attn_hal.conformance.attention import KVCACHE, MLA, VARLEN

_HEADS, _KV_HEADS, _DIM, _PAGE = 32, 8, 128, 64
_GROUP = _HEADS // _KV_HEADS
_RELATIVE_ERROR = 1e-2
# A smaller call that the oracle can afford, with its share of the results.
Part = tuple[Call, tuple[Tensor, ...]]


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _table(length: int) -> Tensor:
    return torch.randperm(length // _PAGE, dtype=torch.int32, device="cuda")[None]


def _decode(length: int) -> Call:
    caches = {name: _normal(length // _PAGE, _PAGE, _KV_HEADS, _DIM) for name in ("k_cache", "v_cache")}
    keys = {"page_table": _table(length), "cache_seqlens": _ints(length - 3), **caches}
    return Call(KVCACHE, {"q": _normal(1, 1, _HEADS, _DIM), "return_softmax_lse": True, **keys})


def _by_kv_head(call: Call, out: Tensor, lse: Tensor) -> Iterator[Part]:
    for head in range(_KV_HEADS):
        group = slice(head * _GROUP, (head + 1) * _GROUP)
        caches = {name: call.arguments[name][:, :, head, None] for name in ("k_cache", "v_cache")}
        yield call.replace(q=call.arguments["q"][:, :, group], **caches), (out[:, :, group], lse[:, group])


def _latent_decode(length: int) -> Call:
    keys = {"k_cache": _normal(length // _PAGE, _PAGE, 1, 576), "block_table": _table(length)}
    rest = {"cache_seqlens": _ints(length - 3), "head_dim_v": 512, "tile_scheduler_metadata": None}
    return Call(MLA, {"q": _normal(1, 1, 16, 576), **keys, **rest})


def _by_value_columns(call: Call, out: Tensor, lse: Tensor) -> Iterator[Part]:
    yield call.replace(head_dim_v=128), (out[..., :128], lse)


def _prefill(length: int) -> Call:
    tensors = {name: _normal(length, _HEADS if name == "q" else _KV_HEADS, _DIM) for name in "qkv"}
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), _ints(0, length))
    return Call(VARLEN, {**tensors, **offsets, "causal": True, "return_softmax_lse": True})


def _by_query_runs(call: Call, out: Tensor, lse: Tensor) -> Iterator[Part]:
    """Under a causal mask, the queries up to any token are a call of their own on the keys up to it."""
    for end in (8, len(out) // 3, len(out) // 2 + 4, len(out)):
        rows = slice(end - 8, end)
        part = call.replace(q=call.arguments["q"][rows], cu_seqlens_q=_ints(0, 8), cu_seqlens_k=_ints(0, end))
        yield part, (out[rows], lse[:, rows])


_WORKLOADS: dict[str, tuple[Callable[[int], Call], Callable[..., Iterator[Part]], int]] = {
    "decode": (_decode, _by_kv_head, 2**20),
    "MLA decode": (_latent_decode, _by_value_columns, 2**20),
    "prefill": (_prefill, _by_query_runs, 2**17),
}


def _relative_error(call: Call, results: tuple[Tensor, ...]) -> float:
    compare(call, results, strict=True)
    right = oracle.evaluate(call.function, call.arguments)[0]
    return float((results[0] - right).norm() / right.norm())


def long_sequences(provider: str = "triton") -> None:
    """Run each at a quarter, half and all of its length. Memory is the call's peak beyond its inputs."""
    torch.manual_seed(0)
    failed = False
    for name, (build, parts, longest) in _WORKLOADS.items():
        peaks = []
        for length in (longest // 4, longest // 2, longest):
            call = build(length)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with attn_hal.use(provider):
                results = call.run()
            peaks.append((torch.cuda.max_memory_allocated() - before) / 2**20)
            error = max(itertools.starmap(_relative_error, parts(call, *results)))
            print(f"{provider} {name} of {length} tokens: {peaks[-1]:.1f} MiB, L2 error {error:.1e}", flush=True)
            failed |= not error <= _RELATIVE_ERROR
            del call, results
        failed |= peaks[-1] > 4 * peaks[0] + 1
    if failed:
        raise typer.Exit(1)
