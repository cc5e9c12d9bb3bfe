"""The SGLang scripts in ci/ fail when they should."""

from ci import sglang_releases
from ci.sglang_gpu import report
from ci.sglang_gpu.jobs import Job


def test_a_release_with_a_moved_hook_or_a_new_argument_is_faulted():
    caller = """
from sgl_fa3 import flash_attn_with_kvcache as attend
def forward(q, k_cache, v_cache):
    more = {"sinks": None}
    more["bias"] = 1
    attend(q, v_cache, k_cache, causal=True, novelty=2, **more)
"""
    calls, faults = sglang_releases.check({"srt.backend": caller, "srt.moved": "def _is_fa3_supported(): pass"})
    assert calls == 1
    assert {fault for fault in faults if "is in none of" not in fault} == {
        "_is_fa3_supported is defined in srt.moved, where no hook looks",
        "srt.backend passes bias to flash_attn_with_kvcache",
        "srt.backend passes novelty to flash_attn_with_kvcache",
        "srt.backend passes v_cache where flash_attn_with_kvcache takes k_cache",
        "srt.backend passes k_cache where flash_attn_with_kvcache takes v_cache",
    }
    assert any(fault.startswith("ATTENTION_BACKENDS is in none of") for fault in faults)


def test_each_kind_of_bad_result_on_a_gpu_is_faulted():
    job, own = Job("1.0.1", "llama", "fa3", "deterministic"), Job("1.0.1", "llama", "triton")
    errors = {"mean": 0.02, "largest": 0.1, "if wrong": 2.0}
    good = {"errors": errors, "providers": ["triton"], "compiles": 6, "late compiles": 0, "same bits": {"cached": True}}
    assert report.faults(job, {job: good, own: good}) == []
    assert report.faults(job, {job: good, own: {}}) and report.faults(job, {job: {}, own: good})
    for change in (
        {"errors": errors | {"mean": 0.03}},
        {"errors": errors | {"largest": 0.3}},
        {"errors": errors | {"if wrong": 0.1}},
        {"providers": ["torch", "triton"]},
        {"compiles": 0},
        {"late compiles": 1},
        {"same bits": {"cached": False}},
    ):
        assert len(report.faults(job, {job: good | change, own: good})) == 1, change
