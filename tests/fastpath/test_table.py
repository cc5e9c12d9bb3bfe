"""A request is taken for an earlier one only if it differs in nothing but its tensors' addresses and values."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch._dynamo  # FakeTensorMode imports it, which several threads can't do at once.
from torch._subclasses import FakeTensorMode

from attn_hal.hal.fastpath.extension import _load, load
from attn_hal.hal.fastpath.table import FastPath
from attn_hal.hal.geometry import Geometry
from attn_hal.hal.ops import Op, Request

pytestmark = pytest.mark.usefixtures("extension")


def _table(rows=3, columns=4, device="cpu"):
    return torch.zeros(rows, columns, dtype=torch.int32, device=device)


def _request(device="cpu", **changes):
    q, k = torch.zeros(3, 1, 4, 16, device=device), torch.zeros(9, 8, 2, 16, device=device)
    return Request(q, k, k, _table(device=device), softmax_scale=0.5, max_seqlen_q=1)._replace(**changes)


def _remembers(fastpath, request, kernel):
    """Whether C++ takes it."""
    geometry = Geometry("its layer", (0,), "the rest")
    fastpath.remember(request, geometry, kernel)
    return fastpath.find(geometry) is None


def _knowing(request):
    fastpath = FastPath()
    assert _remembers(fastpath, request, lambda each: (each,))
    return fastpath


class Subclass(torch.Tensor):
    pass


OTHERS = {
    "shape": lambda: {"q": torch.zeros(2, 1, 4, 16)},
    "rank": lambda: {"q": torch.zeros(3, 4, 16)},
    "high rank": lambda: {"q": torch.zeros((1,) * 60)},
    "strides": lambda: {"q": torch.zeros(3, 1, 4, 32)[..., :16]},
    "dtype": lambda: {"q": torch.zeros(3, 1, 4, 16, dtype=torch.int32)},
    "device": lambda: {"q": torch.zeros(3, 1, 4, 16, device="meta")},
    "alignment": lambda: {"q": torch.zeros(193)[1:].view(3, 1, 4, 16)},
    "negated": lambda: {"q": torch._neg_view(torch.zeros(3, 1, 4, 16))},
    "sparse": lambda: {"q": torch.zeros(3, 1, 4, 16).to_sparse()},
    "gradient": lambda: {"q": torch.zeros(3, 1, 4, 16, requires_grad=True)},
    "subclass": lambda: {"q": torch.zeros(3, 1, 4, 16).as_subclass(Subclass)},
    "no tensor": lambda: {"q": 1},
    "one less": lambda: {"page_table": None},
    "one more": lambda: {"sinks": torch.zeros(4)},
    "another field": lambda: {"page_table": None, "seqused_k": _table()},
    "op": lambda: {"op": Op.VARLEN},
    "float": lambda: {"softmax_scale": 0.25},
    "int": lambda: {"max_seqlen_q": 2},
    "huge int": lambda: {"window_left": 2**70},
    "bool": lambda: {"causal": True},
    "another option": lambda: {"max_seqlen_q": None, "max_seqlen_k": 1},
}


def test_other_tensors_of_one_geometry_reach_the_kernel():
    fastpath, later = _knowing(_request()), _request(page_table=torch.ones(13, dtype=torch.int32)[1:].view(3, 4))
    (given,) = fastpath.serve(later)
    assert given is later


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_difference_is_another_request(name, capfd):
    assert _knowing(_request()).serve(_request(**OTHERS[name]())) is None
    assert capfd.readouterr().err == ""


def test_a_tensor_whose_memory_was_freed_is_another_request():
    request = _request()
    fastpath = _knowing(request)
    request.k.untyped_storage().resize_(0)
    assert fastpath.serve(request) is None


def test_a_parameter_is_served_only_where_no_gradient_is_tracked():
    request = _request(sinks=torch.nn.Parameter(torch.zeros(4)))
    with torch.no_grad():
        fastpath = _knowing(request)
        assert fastpath.serve(request)
    assert fastpath.serve(request) is None


@pytest.mark.parametrize("rows", [1, 3])
def test_the_end_of_a_narrow_tables_storage_counts_on_an_accelerator(rows):
    def narrow(stored_rows):
        return _request("meta", page_table=_table(stored_rows, 50, "meta")[:rows, :1])

    fastpath = _knowing(narrow(5))
    assert fastpath.serve(narrow(5)) and fastpath.serve(narrow(4)) is None


def test_what_only_python_can_compare_is_left_to_it():
    requests = [_request(max_seqlen_q=np.int64(1)), _request(score_mod=abs), _request(**OTHERS["subclass"]())]
    assert not any(_remembers(FastPath(), each, abs) for each in requests)


def test_a_hint_that_no_kernel_reads_is_in_no_key_but_must_be_a_length():
    fastpath = _knowing(_request(max_seqlen_k=5))
    assert fastpath.serve(_request(max_seqlen_k=900))
    assert not any(fastpath.serve(_request(max_seqlen_k=bad)) for bad in (-1, 2**31, 1.5))


def test_it_keeps_no_tensor_and_a_bounded_number_of_kernels():
    def kernel(request):
        return (1,)

    fastpath, request = FastPath(), _request()
    _remembers(fastpath, request, kernel)
    fastpath.serve(request)
    q, first = weakref.ref(request.q), weakref.ref(kernel)
    del request, kernel
    assert q() is None and first() is not None
    other = _request()
    for tokens in range(2, 1100):
        _remembers(fastpath, other._replace(max_seqlen_q=tokens), abs)
    gc.collect()
    assert first() is None


def test_a_kernels_error_reaches_the_caller():
    fastpath, request = FastPath(), _request()
    _remembers(fastpath, request, lambda each: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fastpath.serve(request)


def test_the_setting_turns_it_off(process):
    process.set(NO_SHORTCUT="yes")
    assert "ATTN_HAL_NO_SHORTCUT" in load() and not _remembers(FastPath(), _request(), abs)


def test_it_loads_from_several_threads_under_any_mode(extension):
    def first_call(_):
        start.wait()
        with torch.inference_mode(), torch.device("meta"), FakeTensorMode():
            return load()

    start = threading.Barrier(4, timeout=60)
    _load.cache_clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first_call, range(4))) == [extension] * 4
