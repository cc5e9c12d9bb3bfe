"""A GPU can't raise on a bad length or page number without a sync. It must still write nothing outside a tensor."""

from dataclasses import replace

import pytest

import attn_hal
from attn_hal.conformance import verify
from attn_hal.conformance.cases import APPEND, EXTEND, LATENT, PREFIXED
from attn_hal.conformance.oracle import as_bits
from tests.safety.spoil import out_of_range

SPECS = {
    "append-paged": replace(EXTEND, new_lens=(5, 1, 70), packed_new=True, out=True),
    "append-dense": replace(APPEND, batch_idx=True, leftpad=(5, 0, 9), rotary_dim=64, rotary_seqlens=True, out=True),
    "varlen": replace(PREFIXED, seqused_q=True, lengths="tensor", out=True),
    "mla": replace(LATENT, out=True),
}
GUARD = 0x5A5A


def guarded(tensor):
    """A copy of the tensor between two bands as large as eight of itself, and the bands."""
    bands = tensor.new_empty(17, *tensor.shape)
    as_bits(bands).fill_(GUARD)
    return bands[8].copy_(tensor), (bands[:8], bands[9:])


@pytest.mark.gpu
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_nothing_outside_a_tensor_is_written(spec):
    call = spec.build("cuda")
    written = {name: guarded(call.arguments[name]) for name in {"k_cache", "v_cache", "out"} & call.arguments.keys()}
    with attn_hal.use("triton"):
        for name, value in out_of_range(call, spec):
            call.replace(**{key: tensor for key, (tensor, _) in written.items()}, **{name: value}).run()
            for key, (_, bands) in written.items():
                assert all((as_bits(band) == GUARD).all() for band in bands), (
                    f"{name}={value.tolist()} wrote around {key}"
                )
        verify(call)
