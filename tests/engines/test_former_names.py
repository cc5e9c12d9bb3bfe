"""Release 0.1.0 kept the engines' code under other names, which still lead to the one copy of it."""

import importlib
import sys
from collections import Counter

import pytest
import torch

from tests.dialects.plain import assert_same, plain

FORMER = {
    "dropin.after_import": "after_import spec_from_others",
    "dropin.aliases": "install",
    "dropin.rebind": "rebind_in_sglang",
    "dropin.vendor_spellings": "get_mla_decoding_metadata",
    "sglang.hooks": "HOOKS Hook MLA_BACKEND_NAMES callbacks require_mla_hooks",
    "sglang.mla_layout": "Layout LayoutBuilder Sequences offsets_of",
    "sglang.releases": "Release",
}


def test_each_name_is_there_and_no_file_loads_twice():
    for module, names in FORMER.items():
        importlib.import_module(f"attn_hal.engines.{module}")
        assert set(names.split()) <= set(dir(importlib.import_module(f"attn_hal.{module}")))
    files = Counter(getattr(module, "__file__", name) for name, module in sys.modules.items() if "attn_hal." in name)
    assert max(files.values()) == 1


@pytest.mark.parametrize("queries", [1, 5])
def test_masks_made_by_the_former_functions(queries):
    pytest.importorskip("transformers")
    from attn_hal.transformers import attention, masks, spans

    q, k = torch.randn(2, 2, queries, 16), torch.randn(2, 2, 9, 16)
    causal = torch.ones(2, 9, 9, dtype=torch.bool).tril()[:, -queries:]
    made = (
        masks.make_mask(2, queries, 9, 9 - queries),
        masks.layer_mask(None, q, 9, True, None),
        spans.span_mask(lambda start, stop: causal[:, start:stop], 2, queries, 9, q.device),
    )
    for mask in made:
        assert isinstance(mask, spans.SpanMask)
        out, _ = attention.attend(torch.nn.Identity(), q, k, k, mask)
        assert_same(out, plain(*(each.transpose(1, 2) for each in (q, k, k)), causal=True)[0])
