"""Which sequences read their leading pages together."""

from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import compare
from attn_hal.conformance.cases import SHARING

# The sums of a row that shares are grouped otherwise, which float32 shows.
BASE = replace(SHARING, dtype=torch.float32)
ALL = {0, 1, 3, 4, 5, 6, 7, 8}
NESTED = replace(BASE, q_lens=(1,) * 6, k_lens=(900,) * 6, prefixes=tuple((0, n) for n in (256, 896, 512, 0, 896, 512)))
SHARERS = {
    "groups": (BASE, ALL),
    "pages-of-1": (replace(BASE, page_size=1), ALL),
    "pages-of-256": (replace(BASE, page_size=256), ALL - {6}),
    "nested": (NESTED, {0, 1, 2, 4, 5}),
    # One of the second group has no query and one has too many, which leaves the third alone.
    "verify": (replace(BASE, q_lens=(4, 3, 1, 4, 0, 2, 4, 40, 3), sinks=torch.float32, softcap=5.0), ALL - {1, 4, 7}),
    "equal-descales": (replace(BASE, descales="qkv", descale_form="broadcast"), ALL),
    "window": (replace(BASE, window=(319, 0)), {1, 4, 7}),
    "leftpad": (replace(BASE, leftpad=(0, 5, 0, 0, 5, 7, 0, 5, 0)), {0, 3, 6, 8}),
    "too-short": (replace(BASE, prefixes=((0, 100),) * 9), set()),
    "one-split": (replace(BASE, num_splits=1), set()),
}


def sharers(call, spec, set_threads):
    """The sequences whose bits change once each has a copy of the cache to itself."""
    set_threads(1)
    results, arguments, batch = call.run(), call.arguments, len(spec.k_lens)
    compare(call, results)
    copies = {name: arguments[name].repeat(batch, 1, 1, 1) for name in ("k_cache", "v_cache")}
    offsets = len(arguments["k_cache"]) * torch.arange(batch, dtype=torch.int32)[:, None]
    apart = call.replace(page_table=arguments["page_table"] + offsets, **copies).run()
    pairs = zip(results[0].split(spec.q_lens), apart[0].split(spec.q_lens), strict=True)
    return {number for number, pair in enumerate(pairs) if not torch.equal(*pair)}


@pytest.mark.parametrize(("spec", "expected"), SHARERS.values(), ids=SHARERS)
def test_who_shares(spec, expected, built, serve, set_threads):
    with serve(built):
        assert sharers(spec.build(), spec, set_threads) == expected


@pytest.mark.parametrize("name", ["q_descale", "k_descale", "v_descale"])
def test_a_sequence_with_another_descale_reads_alone(name, built, serve, set_threads):
    descales = torch.ones(len(BASE.k_lens), BASE.kv_heads)
    descales[3, 1] = 0.5
    with serve(built):
        assert sharers(BASE.build().replace(**{name: descales}), BASE, set_threads) == ALL - {3}


def test_the_setting_turns_it_off(built, serve, set_threads, process):
    process.set(SHARED_PREFIX="0")
    with serve(built):
        assert sharers(BASE.build(), BASE, set_threads) == set()
