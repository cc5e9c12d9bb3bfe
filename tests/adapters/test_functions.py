import functools

import pytest

from attn_hal.adapters.functions import taking


def positional(a, b, c=3, d=4, e=5):
    return a, b, c, d, e


def keyword_only(a, b, c=3, *, d=4, e=5):
    return a, b, c, d, e


@functools.wraps(positional)
def decorated(**keywords):
    return positional(**keywords)


@pytest.mark.parametrize("function", [positional, keyword_only, decorated])
def test_each_value_reaches_its_parameter_and_the_rest_keep_their_defaults(function):
    assert taking(function, ("d", "a"), b="fixed")("first", "second") == ("second", "fixed", 3, "first", 5)
