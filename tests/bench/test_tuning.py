"""A model's layers, profiles, and the command that makes one. Times are given, so no test asserts a speed."""

import json
import math
import time
import warnings
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import attn_hal
from attn_hal.bench import model, runner, tuning
from attn_hal.bench.model import model_cases, model_workloads
from attn_hal.cli import app
from attn_hal.conformance import verify
from attn_hal.conformance.cases import DECODE, EXTEND
from attn_hal.hal import profile
from attn_hal.hal.profile import LayerProfile, Profile
from tests.adapters.stand_ins import flashinfer
from tests.machines import process  # noqa: F401

CPU = torch.device("cpu")
SMALL = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 256, "torch_dtype": "bfloat16"}
LAYER = "flash_attn_with_kvcache (bfloat16, heads 4/2, head size 64/64, page size 16)"
DEEPSEEK = {
    "num_attention_heads": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
GPT_OSS = {"model_type": "gpt_oss", "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}


def folder_of(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("config", "ranks", "layers"),
    [
        (SMALL, 4, {("kvcache", 1, 1, 64, 64, -1)}),
        (SMALL | {"sliding_window": 4096, "use_sliding_window": False}, 1, {("kvcache", 4, 2, 64, 64, -1)}),
        (GPT_OSS | {"sliding_window": 128}, 2, {("kvcache", 32, 4, 64, 64, -1), ("kvcache", 32, 4, 64, 64, 127)}),
        (
            {"text_config": {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}},
            1,
            {("kvcache", 16, 4, 256, 256, -1)},
        ),
        ({"n_head": 71, "n_embd": 4544, "multi_query": True}, 1, {("kvcache", 71, 1, 64, 64, -1)}),
        (DEEPSEEK, 8, {("mla", 16, 1, 576, 512, -1), ("varlen", 16, 16, 192, 128, -1)}),
    ],
)
def test_a_models_layers_on_one_rank(tmp_path, config, ranks, layers):
    rows = model_workloads(folder_of(tmp_path, config), ranks).values()
    assert {(w.call, w.heads, w.kv_heads, w.dim, w.dim_v, w.window) for w in rows} == layers


@pytest.mark.parametrize(
    ("config", "ranks", "why"),
    [
        ([], 1, "no JSON object"),
        ({"hidden_size": 64}, 1, "has no num_attention_heads"),
        (SMALL, 3, "4 heads can't be shared out among 3"),
        (SMALL | {"num_key_value_heads": 3}, 1, "don't divide"),
        (SMALL | {"head_dim": "64"}, 1, 'head_dim is "64"'),
        (SMALL | {"attn_logit_softcapping": math.nan}, 1, "attn_logit_softcapping is NaN"),
        (SMALL | {"use_sliding_window": "false", "sliding_window": 8}, 1, "use_sliding_window is"),
    ],
)
def test_a_config_that_gives_no_layers(tmp_path, config, ranks, why):
    with pytest.raises(ValueError, match=why):
        model_workloads(folder_of(tmp_path, config), ranks)


@pytest.mark.parametrize("page", [1, 64])
@pytest.mark.parametrize("config", [GPT_OSS | {"sliding_window": 128}, DEEPSEEK | {"index_topk": 128}])
def test_the_cases_and_the_rows_are_the_same_layers(tmp_path, config, page):
    def named(signature):
        return profile.layer_name(signature)

    folder = folder_of(tmp_path, config)
    rows = model_workloads(folder, 8, page, "cpu")
    for case in model_cases(folder, 8, page):
        call, row = case.spec.build(), tuning.make_inputs(rows[case.name].tiny(), CPU, copies=1)[0]
        assert named(attn_hal.explain(call.callable, **call.arguments).signature) == named(
            attn_hal.explain(tuning.our_call(row)).signature
        )


def provider_of(spec, **arguments):
    call = spec.build().replace(**arguments)
    return attn_hal.explain(call.callable, **call.arguments).provider


def use_profile(process, tmp_path, **changes):  # noqa: F811
    path = tmp_path / "Profile.json"
    layer = LayerProfile({"decode": ["flash_mla", " Torch"], "verify": ["torch"]})
    replace(Profile.empty(CPU), layers={LAYER: layer}).write(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    process.set(PROFILE=str(path))
    return path


def test_a_profile_steers_only_its_own_layer_and_phase(process, tmp_path):  # noqa: F811
    use_profile(process, tmp_path)
    assert provider_of(DECODE) == provider_of(replace(EXTEND, q_lens=(16, 1, 2))) == "torch"
    others = provider_of(EXTEND), provider_of(replace(DECODE, dim=128)), provider_of(DECODE, num_splits=1)
    assert others == ("native",) * 3
    with attn_hal.use("native", "torch"):
        assert provider_of(DECODE) == "native"


def test_a_name_that_is_no_provider_is_pointed_out(process, tmp_path):  # noqa: F811
    use_profile(process, tmp_path, layers={LAYER: {"providers": {"decode": ["gone", "torch"]}}})
    with pytest.warns(UserWarning, match="'gone', which is no provider"):
        assert provider_of(DECODE) == "torch"


@pytest.mark.parametrize("changes", [{"chip": "another"}, {"triton": "3.0.0"}, {"format": 2, "layers": "new"}])
def test_a_profile_from_elsewhere_is_passed_over_with_one_warning(process, tmp_path, changes):  # noqa: F811
    use_profile(process, tmp_path, **changes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert provider_of(DECODE) == provider_of(EXTEND) == "native"
    assert ["passes over the profile" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"format": "1"}, "its format is"),
        ({"format": math.nan}, "its format is NaN"),
        ({"layers": []}, "layers is \\[\\]"),
        ({"layers": {LAYER: {"providers": {"decode": "torch"}}}}, "expected a list of names"),
        ({"layers": {LAYER: {"tiles": {"prefill": {"warps": 3}}}}}, "warps of prefill is 3"),
        ({"layers": {LAYER: {"tile": {}}}}, "has 'tile'"),
    ],
)
def test_a_damaged_profile_is_an_error_that_names_the_cause(process, tmp_path, changes, why):  # noqa: F811
    path = use_profile(process, tmp_path, **changes)
    with pytest.raises(ValueError, match=f"{path.name} is not a profile.*{why}"):
        DECODE.build().run()
    with attn_hal.use("torch"), pytest.raises(ValueError, match="is not a profile"):
        DECODE.build().run()


def test_a_write_that_fails_leaves_the_old_profile(process, tmp_path, monkeypatch):  # noqa: F811
    path = use_profile(process, tmp_path)
    before = path.read_bytes()
    monkeypatch.setattr(profile.os, "fsync", lambda _: open(tmp_path))  # noqa: SIM115
    with pytest.raises(OSError):
        Profile.empty(CPU).write(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_the_search_walks_to_the_best_tile_and_round_one_that_fails():
    start = {"block_m": 16, "block_n": 16, "warps": 8, "stages": 1, "resident": 4, "registers": 0}
    best = {"block_n": 128, "warps": 2}

    def cost(tile):
        distance = sum(abs(math.log2(tile[key] / value)) for key, value in best.items())
        return math.inf if (tile["block_n"], tile["warps"]) == (32, 8) else 1 + distance - 0.001 * tile["stages"]

    def search(deadline):
        return tuning.descend("prefill", start, lambda tiles: list(map(cost, tiles)), deadline)

    assert search(math.inf) == start | best and search(time.monotonic()) == start


def test_the_search_takes_steps_that_pay_only_together():
    start = {"block_m": 128, "block_n": 64, "warps": 4, "stages": 2, "resident": 4, "registers": 0}
    deeper = start | {"warps": 8, "stages": 3}
    path = [start, deeper, deeper | {"block_n": 32, "registers": 128}]

    def times(tiles):
        return [3 - path.index(tile) if tile in path else 9 for tile in tiles]

    assert tuning.descend("prefill", start, times, math.inf) == path[-1]


def tune(tmp_path, *options):
    path = tmp_path / "profile.json"
    arguments = ["tune", "--model", folder_of(tmp_path, SMALL), "--page-size", "16", "-o", str(path), *options]
    return CliRunner().invoke(app, [*arguments, "--device", "cpu"]), path


@pytest.fixture
def clock(monkeypatch):
    """Small rows, timed by a function of the contender's name and the row's."""

    def install(microseconds, rows=("decode", "verify", "prefill")):
        sizes = {"decode": (2, 1, 40), "verify": (2, 4, 40), "prefill": (1, 20, 40)}
        monkeypatch.setitem(model._SIZES, "cpu", {row: sizes[row] for row in rows})
        monkeypatch.setattr(runner, "sampler", lambda calls, *_: calls)
        monkeypatch.setattr(
            runner,
            "interleave",
            lambda samplers, *_: {entry: microseconds(entry.contender.name) for entry in samplers},
        )

    return install


@pytest.mark.parametrize("wrong", [False, True])
def test_the_fastest_provider_that_is_right_wins(process, tmp_path, clock, wrong):  # noqa: F811
    process.on("rtx5090")
    modules = flashinfer.release()
    if wrong:
        modules[0].xqa_batch_decode_with_kv_cache = tuning.functools.wraps(flashinfer.xqa_batch_decode_with_kv_cache)(
            lambda **given: flashinfer.xqa_batch_decode_with_kv_cache(**given | {"bmm1_scale": 1.0})
        )
    process.imports(modules)
    clock({"flashinfer": 1.0, "torch": 2.0, "native": 3.0}.get)
    result, path = tune(tmp_path, "-p", "flashinfer,native,torch")
    assert result.exit_code == 0 and "1.50×" in result.output and ("Left out: flashinfer" in result.output) == wrong
    process.set(PROFILE=str(path), ORDINARY_INPUTS="1")
    decode = replace(DECODE, lse=False)
    assert (provider_of(decode), provider_of(EXTEND)) == ("torch" if wrong else "flashinfer", "torch")


def test_a_tuned_tile_reaches_the_triton_kernel(process, tmp_path, clock, monkeypatch):  # noqa: F811
    pytest.importorskip("triton", minversion="3.4")
    from attn_hal.fallbacks.triton import variants

    monkeypatch.setattr(tuning, "_MOVES", [{"block_n": -1}])
    clock(lambda name: 1.0 if "'block_n': 32" in name else 2.0, rows=["decode"])
    make, made = tuning.make_inputs, []
    for module in (tuning, runner):
        monkeypatch.setattr(module, "make_inputs", lambda row, *a, **k: made.append(row) or make(row, *a, **k))
    result, path = tune(tmp_path, "-p", "triton")
    assert result.exit_code == 0, result.output
    assert len(made) == 2  # the row, and the small form that is compared with torch
    tuned = profile.read(path).layers[LAYER].tiles
    assert {name: tile["block_n"] for name, tile in tuned.items()} == {"few_rows": 32}
    process.set(PROFILE=str(path))
    load, tiles = variants.load_program, []
    monkeypatch.setattr(variants, "load_program", lambda p, *rest: tiles.append(p.arguments[2].tile) or load(p, *rest))
    with attn_hal.use("triton"):
        verify(DECODE.build())
    assert tiles[0].block_n == 32


def test_tune_overwrites_no_other_kind_of_file(process, tmp_path):  # noqa: F811
    result, _ = tune(tmp_path, "-o", str(tmp_path / "config.json"))
    assert result.exit_code == 2 and json.loads((tmp_path / "config.json").read_text()) == SMALL


@pytest.mark.parametrize("command", [["doctor"], ["check", "-p", "torch"], ["bench", "-p", "torch"]])
def test_the_other_commands_take_a_model(process, tmp_path, clock, command):  # noqa: F811
    clock(lambda name: 1.0)
    result = CliRunner().invoke(app, [*command, "--device", "cpu", "--json", "--model", folder_of(tmp_path, SMALL)])
    assert result.exit_code == 0 and "full-verify" in result.stdout
    assert CliRunner().invoke(app, [*command, "--tp", "2"]).exit_code == 2
