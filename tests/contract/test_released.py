"""A program written against release 0.1.0 keeps working: names, positions, defaults, settings, flags and plug-ins."""

import json
from ast import literal_eval
from pathlib import Path

from tests.contract.surface import surface


def _holds(fact, today):
    """A parameter may have gained a default."""
    prefix, _, required = fact.partition(" requires ")
    if required:
        now = next((each.partition(" requires ")[2] for each in today if each.startswith(f"{prefix} requires ")), None)
        return now is not None and set(literal_eval(now)) <= set(literal_eval(required))
    return fact in today or any(each.startswith(f"{fact}=") for each in today)


def test_nothing_that_was_released_is_gone_or_has_moved():
    released, today = json.loads(Path(__file__).with_name("surface-0.1.0.json").read_text()), set(surface())
    assert [fact for fact in released if not _holds(fact, today)] == []
