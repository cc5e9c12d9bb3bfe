"""The views and bounds that adapters hand to vendor kernels. Meta tensors stand for an accelerator's."""

import pytest
import torch

from attn_hal.adapters import operands
from attn_hal.hal.ops import Request


def _request(**fields):
    cache = torch.empty(9, 16, 2, 64, device="meta")
    return Request(**{"q": torch.empty(3, 1, 4, 64, device="meta"), "k": cache, "v": cache} | fields)


@pytest.mark.parametrize(
    ("rows", "columns", "width"),
    [
        (slice(3), slice(1), 50),
        (slice(3), slice(50), 50),
        (slice(5, 8), slice(2, 4), 48),  # The last row ends with the storage.
        (slice(6, 7), slice(1), 100),  # A single row runs to the end.
    ],
)
def test_a_captured_table_is_widened_in_place(rows, columns, width):
    view = torch.empty(8, 50, dtype=torch.int32, device="meta")[rows, columns]
    request = _request(page_table=view)
    table = operands.whole_rows(request)(request)
    assert (table.shape, table.stride(), table.storage_offset()) == ((len(view), width), (50, 1), view.storage_offset())


@pytest.mark.parametrize(("hint", "bound"), [(4, 4), (None, 8), (2, 8), (0, 8), (1000, 8)])
def test_a_hint_that_the_shapes_disprove_is_replaced(hint, bound):
    request = _request(q=torch.empty(8, 4, 64), cu_seqlens_q=torch.tensor([0, 4, 6, 8]), max_seqlen_q=hint)
    assert operands.longest_query(request) == bound
