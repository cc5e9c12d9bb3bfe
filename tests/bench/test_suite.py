"""Reading suites, and the work and inputs that a row stands for."""

import json

import pytest
import torch

from attn_hal.bench import Rates, Workload, load_suite, make_inputs

ROW = {"name": "mine", "call": "kvcache", "kv": 100}


def load(tmp_path, content, encoding="utf-8"):
    path = tmp_path / "suite.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return load_suite(path, "cpu")


def test_rows_are_chosen_by_name_or_pattern():
    assert (len(load_suite()), len(load_suite(kind="cpu"))) == (22, 8)
    assert list(load_suite(rows=["mla-h1*", "verify"])) == ["verify", "mla-h16", "mla-h128", "mla-h128-q2"]
    with pytest.raises(ValueError, match=r"no gpu row matches 'verfy'.*verify"):
        load_suite(rows=["verify", "verfy"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [[ROW], {"cpu": [ROW]}, [ROW | {"kv": 100.0, "page": None}]])
def test_a_users_file_is_read(tmp_path, content, encoding):
    assert load(tmp_path, content, encoding) == {"mine": Workload("mine", "kvcache", 100)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ('[{"kv": 1, "kv": 2}]', "'kv' appears twice"),
        ({"gpu": [ROW]}, "no cpu rows"),
        ([ROW, ROW], "row 2: the name 'mine'"),
        ([ROW | {"head": 4}], "'head' is no field"),
        ([ROW | {"kv": None}], "kv is missing"),
        ([ROW | {"kv": "100"}], 'kv is "100"'),
        ([ROW | {"batch": True}], "batch is true"),
        ([ROW | {"page": 0}], "page is 0"),
        ([ROW | {"skew": "false"}], 'skew is "false"'),
        ([ROW | {"call": "decode"}], 'call is "decode"'),
        ([ROW | {"heads": 28}], "kv_heads is 8"),
        ([ROW | {"q": 101}], "q is 101"),
        ([ROW | {"call": "mla", "window": 7}], "window has no meaning for mla"),
        ([ROW | {"call": "mla", "q": 0, "skew": True, "batch": 2}], "several lengths"),
        ([ROW | {"call": "sparse-decode"}], "topk is missing"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize("window", [-1, 0, 9, 500])
@pytest.mark.parametrize("q", [0, 1, 20])
def test_only_visible_keys_count(q, window):
    workload = Workload("w", "kvcache", 70, batch=5, q=q, heads=4, kv_heads=2, dim=8, window=window, skew=True)
    assert workload.kv_lengths == [70, 35, 23, 17, 16]
    pairs = keys = 0
    for queries, length in zip(workload.q_lengths, workload.kv_lengths, strict=True):
        visible = torch.ones(length, length).tril().triu(-window if window >= 0 else -length)[-queries:]
        pairs, keys = pairs + visible.sum(), keys + visible.any(0).sum()
    assert workload.flops == pairs * 4 * 32
    assert workload.bytes_moved == keys * 2 * 32 + sum(workload.q_lengths) * 4 * 32


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    suite, rates = load_suite(), Rates(read_gb_s=4000, gemm_tflop_s=800)
    assert rates.floor_us(suite["decode-long"]) == pytest.approx(32768 * 8 * 512 / 4e6, rel=1e-3)
    assert rates.floor_us(suite["mla-h128"]) == pytest.approx(128 * 4096 * 128 * 2 * 1088 / 8e8)


def test_copies_are_equal_but_apart_and_exceed_the_cache():
    workload = Workload("w", "kvcache", 50, batch=3, heads=2, kv_heads=1, dim=16, page=4, skew=True)
    copies = make_inputs(workload, "cpu")
    assert len({x.k.data_ptr() for x in copies}) * workload.bytes_moved >= 2 << 16
    assert torch.equal(copies[0].v, copies[-1].v)
    pages = [page for row, count in zip(copies[0].page_table.tolist(), (13, 7, 4), strict=True) for page in row[:count]]
    assert pages != sorted(pages) == list(range(24))


def test_sparse_queries_pick_distinct_earlier_keys_of_their_own():
    (x,) = make_inputs(Workload("w", "sparse-decode", 10, batch=2, q=4, heads=1, page=4, topk=8), "cpu", copies=1)
    for table, rows in zip(x.page_table.tolist(), x.indices.tolist(), strict=True):
        slots = [page * 4 + offset for page in table for offset in range(4)]
        for keys, row in zip(range(7, 11), rows, strict=True):
            assert len(set(row) & set(slots[:keys])) == 8 - row.count(-1) == min(keys, 8)
