"""Reading suites, and the work and inputs that a row stands for."""

import json

import pytest
import torch

from attn_hal.bench import Rates, Workload, load_suite, make_inputs, random_batches

ROW = {"name": "mine", "call": "kvcache", "kv": 100}
MIXED = {"name": "mine", "call": "kvcache", "mix": [[2, 1, 50], [1, 0, 9]]}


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
        ([ROW | {"kv": 1e30}], r"kv is 1e\+30"),
        ([ROW | {"kv": float("nan")}], "kv is NaN"),
        ([ROW | {"batch": 2**30}], "1073741824 sequences"),
        ([ROW | {"batch": 4, "kv": 2**30}], "4294967296 keys"),
        ([ROW | {"context": 99}], "context is 99"),
        ([ROW | {"softcap": -1}], "softcap is -1"),
        ([ROW | {"dtype": ["fp16"]}], "dtype is"),
        ([ROW | {"dtype": "fp16", "fp8": True}], "dtype has no meaning"),
        ([ROW | {"q16": True}], "without fp8"),
        ([ROW | {"causal": False, "window": 3}], "causal is false"),
        ([ROW | {"call": "varlen", "shared": 16}], "shared has no meaning for varlen"),
        ([ROW | {"prefixes": 2}], "prefixes has no meaning without shared"),
        ([MIXED | {"shared": 4, "prefixes": 4}], "prefixes is 4"),
        ([MIXED | {"shared": 16}], "shared is 16"),
        ([MIXED | {"kv": 50}], "kv has no meaning beside mix"),
        ([MIXED | {"mix": []}], r"mix is \[\]"),
        ([MIXED | {"mix": [2, 1, 50]}], "mix is"),
        ([MIXED | {"mix": [[0, 1, 50]]}], "a count in mix is 0"),
        ([MIXED | {"mix": [[1, 1, 50], [1, 7, 6]]}], "q is 7"),
        pytest.param("[" * 100_000, "not valid JSON", id="nested"),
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


def test_the_estimate_is_the_slower_of_memory_and_arithmetic():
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


def test_a_mix_lists_its_sequences_in_order(tmp_path):
    workload = load(tmp_path, [MIXED | {"fp8": True, "q16": True, "causal": False}])["mine"]
    assert (workload.q_lengths, workload.kv_lengths, workload.fp8) == ([1, 1, 9], [50, 50, 9], "cache")
    assert workload.flops == (50 + 50 + 81) * 32 * 512


@pytest.mark.parametrize(("window", "keys"), [(-1, 8 + 3 * 6), (7, 2 + 3 * 6), (3, 3 * 4)])
def test_whole_shared_pages_are_held_and_counted_once(window, keys):
    workload = Workload("w", "kvcache", 14, 3, heads=1, kv_heads=1, dim=8, page=4, window=window, shared=10, context=99)
    (x,) = make_inputs(workload, "cpu", copies=1)
    assert (x.page_table.shape, len(x.k), x.max_kv) == ((3, 25), 8, 99)
    assert [len(set(column)) for column in x.page_table.T[:4].tolist()] == [1, 1, 3, 3]
    assert x.page_table[:, :4].unique().tolist() == list(range(8))
    assert workload.bytes_moved == (keys + 3) * 32


def test_several_prefixes_take_turns():
    workload = Workload("w", "kvcache", 12, 5, heads=1, kv_heads=1, dim=8, page=4, shared=8, prefixes=2)
    table = make_inputs(workload, "cpu", copies=1)[0].page_table
    assert torch.equal(table[2:, :2], table[:3, :2])
    assert table.unique().tolist() == list(range(2 * 2 + 5))
    assert workload.bytes_moved == (2 * 8 + 5 * 4 + 5) * 32


@pytest.mark.parametrize("kind", ["gpu", "cpu"])
def test_random_batches_follow_from_the_seed_and_cover_serving(kind):
    drawn = list(random_batches(100, 5, kind).values())
    assert drawn[:7] == list(random_batches(7, 5, kind).values()) != list(random_batches(7, 6, kind).values())
    assert sum(w.call == "mla" for w in drawn) == 25
    assert len({(w.heads, w.kv_heads, w.dim) for w in drawn}) >= 10
    assert len({w.page for w in drawn}) >= 3
    assert sum(min(w.q_lengths) == 1 < w.q for w in drawn) >= 40
    assert any(1 < q <= 32 and kv > 20_000 for w in drawn for _, q, kv in w.mix)


def test_sparse_queries_pick_distinct_earlier_keys_of_their_own():
    (x,) = make_inputs(Workload("w", "sparse-decode", 10, batch=2, q=4, heads=1, page=4, topk=8), "cpu", copies=1)
    for table, rows in zip(x.page_table.tolist(), x.indices.tolist(), strict=True):
        slots = [page * 4 + offset for page in table for offset in range(4)]
        for keys, row in zip(range(7, 11), rows, strict=True):
            assert len(set(row) & set(slots[:keys])) == 8 - row.count(-1) == min(keys, 8)
