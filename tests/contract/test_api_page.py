"""docs/api.md lists the whole public surface, and its example runs."""

import inspect
import re
from pathlib import Path

import pytest

import attn_hal
from attn_hal import flash_attn, flash_mla, indexer

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "api.md").read_text()
DOCUMENTED_ELSEWHERE = {"install", "merge_across_ranks"}


@pytest.mark.parametrize("module", [attn_hal, flash_attn, flash_mla, indexer], ids=lambda module: module.__name__)
def test_every_name_and_argument_is_there(module):
    names = set(module.__all__)
    for name in set(module.__all__) - DOCUMENTED_ELSEWHERE:
        if inspect.isfunction(function := getattr(module, name)):
            parameters = inspect.signature(function).parameters.values()
            names |= {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}
    assert names - set(re.findall(r"\w+", PAGE)) == set()


@pytest.mark.parametrize("page", ["api.md", "sparse.md"])
def test_the_example_runs(page):
    [example] = re.findall(r"```python\n(import .*?)```", (DOCS / page).read_text(), re.DOTALL)
    exec(example, {})


@pytest.mark.parametrize("module", ["flash_attn_2", "flash_attn_3"])
def test_flash_attentions_names_are_on_their_page(module):
    page = (Path(__file__).parents[2] / "docs" / "flash-attn.md").read_text()
    assert set(getattr(attn_hal, module).__all__) <= set(re.findall(r"\w+", page))
