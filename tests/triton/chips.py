"""The GPUs that kernels are compiled for with none present."""

from attn_hal.fallbacks.triton import compat
from attn_hal.fallbacks.triton.target import Target

TARGETS = {
    "sm_80": Target("cuda", 80, 32, 108, 163 << 10),
    "sm_89": Target("cuda", 89, 32, 128, 99 << 10),
    "sm_90": Target("cuda", 90, 32, 132, 227 << 10, gluon=compat.release() >= compat.OLDEST_FOR_HOPPER),
    "sm_100": Target("cuda", 100, 32, 148, 227 << 10),
    "sm_120": Target("cuda", 120, 32, 170, 99 << 10),
    "gfx90a": Target("hip", "gfx90a", 64, 104, 64 << 10),
    "gfx942": Target("hip", "gfx942", 64, 304, 64 << 10),
    "gfx950": Target("hip", "gfx950", 64, 256, 160 << 10),
    "gfx1100": Target("hip", "gfx1100", 32, 96, 64 << 10),
    "gfx1201": Target("hip", "gfx1201", 32, 64, 64 << 10),
}
