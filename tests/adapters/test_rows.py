"""Both ways of making each query token a sequence, and of clearing the rows that see no key."""

import pytest
import torch

from attn_hal.adapters import rows
from attn_hal.hal.ops import Request
from tests.adapters.test_repack import device  # noqa: F401

# The third sequence has more queries than keys, and the last row of q belongs to no sequence.
OFFSETS, LENGTHS, PAGE, WIDTH = [0, 1, 1, 5, 6, 8], [9, 4, 2, 0, 4100], 4, 1030


def request_on(where, causal):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=where)

    q, cache = (torch.empty(shape, dtype=torch.bfloat16, device=where) for shape in ((9, 5, 256), (1, PAGE, 1, 256)))
    table = ints(range(1, 5 * WIDTH + 1)).view(5, WIDTH)
    return Request(q, cache, cache, table, ints(LENGTHS), ints(OFFSETS), causal=causal)


CASES = pytest.mark.parametrize(
    ("causal", "keys"), [(True, [9, 0, 0, 1, 2, 0, 4099, 4100, 0]), (False, [9, 2, 2, 2, 2, 0, 4100, 4100, 0])]
)


@CASES
def test_each_token_gets_its_keys_and_their_pages(device, causal, keys):  # noqa: F811
    request = request_on(device, causal)
    lengths, table = rows.spreader(request, least_keys=1)(request)
    assert lengths.dtype == table.dtype == torch.int32 and lengths.tolist() == [max(count, 1) for count in keys]
    for row, sequence, count in zip(table.tolist(), [0, 2, 2, 2, 2, 3, 4, 4, 4], keys, strict=True):
        pages = -(-count // PAGE)
        assert row == request.page_table[sequence, :pages].tolist() + [0] * (WIDTH - pages)


@CASES
def test_only_the_rows_that_see_no_key_are_cleared(device, causal, keys):  # noqa: F811
    request = request_on(device, causal)
    out = rows.empty_row_clearer(request)(request, torch.ones_like(request.q))
    assert out[:8].float().mean((1, 2)).tolist() == [float(count > 0) for count in keys[:8]]


@pytest.mark.parametrize("chip", [("cuda", 100, 32), ("hip", "gfx942", 64)])
def test_the_kernels_compile(chip):
    pytest.importorskip("triton", minversion="3.6")
    from attn_hal.adapters.rows_kernel import CLEAR, SPREAD
    from attn_hal.fallbacks.triton.program import compile_program
    from attn_hal.fallbacks.triton.target import Target

    for program in (CLEAR, SPREAD):
        assert compile_program(program, Target(*chip, 132, 64 << 10)).kernel.startswith(b"\x7fELF")
