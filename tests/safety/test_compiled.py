"""torch.compile goes through every public tensor function, whole and with dynamic shapes."""

from dataclasses import replace

import pytest
import torch
import torch._dynamo
from torch.utils._python_dispatch import TorchDispatchMode

import attn_hal
from attn_hal import flash_mla
from attn_hal.conformance import CASES, Call, Merge, compare, verify
from attn_hal.conformance.cases import ABSORBED, APPEND, DECODE, EXTEND

SPECS = {case.name: case.spec for case in CASES} | {
    "append-to-one-buffer": replace(ABSORBED, new_lens=(1, 1, 1)),
    "append-only-qv": replace(ABSORBED, new_lens=(1, 1, 1), only_qv=True),
}
EVERY_FUNCTION = [
    "decode-without-lse",
    "decode-into-out",
    "varlen-cached-prefix",
    "append-one-length",
    "append-to-one-buffer",
    "append-only-qv",
    "rotary-seqlens",
    "mla-verify",
    "mla-fp8-q-and-cache",
    "mla-fp8-e5m2",
    "sparse-decode-656-bytes",
    "sparse-prefill-base-2",
    "v4-two-caches",
    "logits-packed",
    "logits-later-spelling",
    "paged-logits-last-lengths",
    "topk-page-table",
    "merge-base-2",
    "merge-in-place",
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(call, backend="aot_eager"):
    function = torch.compile(call.callable, fullgraph=True, dynamic=True, backend=backend)
    return type("CompiledCall", (Call,), {"callable": staticmethod(function)})(call.function, call.arguments)


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "attn_hal":
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", EVERY_FUNCTION)
def test_whole_graph(name):
    if name == "append-to-one-buffer" and torch.__version__ < "2.5":
        pytest.skip("this torch can't compile writes to two views of one buffer with dynamic shapes")
    verify(compiled(SPECS[name].build()))


@pytest.mark.parametrize("name", ["rotary-seqlens", "append-to-one-buffer", "mla-verify", "merge-in-place"])
@pytest.mark.gpu
def test_inductor_on_gpu(name):
    verify(compiled(SPECS[name].build("cuda"), "inductor"))


def test_inductor_appends_in_place():
    verify(compiled(SPECS["rotary-seqlens"].build(), "inductor"))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_new_shapes_reuse_the_graph():
    for batch in (6, 9, 12):
        lengths = tuple(range(10, 10 + batch))
        spec = replace(EXTEND, q_lens=lengths, k_lens=tuple(7 * length for length in lengths), page_size=3)
        verify(compiled(spec.build()))
    with pytest.raises(torch._dynamo.exc.RecompileError):
        compiled(replace(spec, causal=False).build()).run()


@pytest.mark.parametrize("name", ["decode-without-lse", "rotary-seqlens", "sparse-prefill-base-2", "merge-base-2"])
def test_opcheck(name):
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("attn_hal."):
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    compiled(SPECS[name].build(), lambda graph, inputs: Recorder(graph).run).run()
    [(op, arguments)] = calls
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_helpers_compile():
    def prepare(kv, lengths):
        return flash_mla.unpack_fp8_cache(flash_mla.pack_fp8_cache(kv)), flash_mla.get_mla_metadata(lengths, 16, 1)

    inputs = torch.randn(5, 1, 576), torch.ones(3, dtype=torch.int32)
    whole = torch.compile(prepare, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(whole(*inputs), prepare(*inputs), atol=0, rtol=0)


def test_export_is_right():
    call = DECODE.build()
    q = call.arguments["q"]

    class Layer(torch.nn.Module):
        def forward(self, q):
            return call.replace(q=q).run()

    compare(call.replace(q=-q), torch.export.export(Layer(), (q,), strict=False).module()(-q))


def test_eager_calls_use_no_custom_op():
    with OurOps() as watcher:
        APPEND.build().run()
        assert not watcher.seen
        torch.ops.attn_hal.merge("", *Merge(outputs="given").build().arguments.values(), False)
        assert watcher.seen


def test_overrides_and_errors_are_those_of_run_time():
    call = compiled(DECODE.build())
    call.run()
    with attn_hal.use("torch", batch_invariant=True), pytest.raises(attn_hal.UnsupportedError, match="batch_invariant"):
        call.run()
    call.arguments["cache_seqlens"][0] = 10**6
    with pytest.raises(ValueError, match="cache_seqlens"):
        call.run()


@pytest.mark.parametrize("wrap", [lambda call: call, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(("spec", "name"), [(APPEND, "k"), (DECODE, "q"), (Merge(), "v_b")], ids=["k", "q", "v_b"])
def test_gradients_are_refused(spec, name, wrap):
    call = spec.build()
    call.arguments[name].requires_grad_()
    with pytest.raises(attn_hal.UnsupportedError, match=rf"^{name} requires grad"):
        wrap(call).run()
    with torch.no_grad():
        verify(wrap(call))
