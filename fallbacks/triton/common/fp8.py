"""FP8 to and from wider floats, in hardware where the GPU has the type and from the bits where it doesn't."""

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value


@triton.jit
def fp8_to_half(byte: Value, FORMAT: tl.constexpr, C: tl.constexpr) -> Value:
    """Exact: float16 holds every value of all four types."""
    if FORMAT == "e5m2":
        half = (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif FORMAT == "e4m3fn" and C.converts_e4m3fn:
        half = byte.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif FORMAT == "e5m2fnuz":
        bits = byte.to(tl.uint16)
        sign, magnitude = (bits & 0x80) << 8, bits & 0x7F
        # Its exponent is biased by one more than float16's, and the largest is finite.
        moved = tl.where(magnitude >= 8, (magnitude - 4) << 8, magnitude << 7)
        half = tl.where(bits == 0x80, 0x7E00, sign | moved).to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        # Extending the sign puts a copy of it in the top bit of the exponent, which the mask clears.
        half = ((byte.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)
        if FORMAT == "e4m3fn":
            # Only its NaN, here 1.875, overflows. Floats are multiplied two at a time, but compared one by one.
            half = tl.fma(half * 36000.0, tl.cast(0.0, tl.float16), half * 256.0)
        else:
            half = tl.where(byte == 0x80, float("nan"), half * 128.0)
    return half


@triton.jit
def fp8_pair_to_halves(word: Value, FORMAT: tl.constexpr, C: tl.constexpr) -> Value:
    """The low and the high byte of a 16-bit word."""
    if FORMAT == "e4m3fn" and C.converts_e4m3fn and C.ptx:
        # One shuffle of a register's four bytes serves both conversions. Triton would take five instructions.
        START: tl.constexpr = "{ .reg .b32 t; .reg .b16 l, h; prmt.b32 t, $1, 0, 0x3120; mov.b32 {l, h}, t; "
        low = tl.inline_asm_elementwise(START + "cvt.rn.f16x2.e4m3x2 $0, l; }", "=r,r", [word], tl.float16, True, 2)
        high = tl.inline_asm_elementwise(START + "cvt.rn.f16x2.e4m3x2 $0, h; }", "=r,r", [word], tl.float16, True, 2)
    else:
        low, high = fp8_to_half(word.to(tl.uint8), FORMAT, C), fp8_to_half((word >> 8).to(tl.uint8), FORMAT, C)
    return low, high


@triton.jit
def to_float(stored: Value, FORMAT: tl.constexpr, C: tl.constexpr) -> Value:
    """float32 from a stored value: bytes of an FP8 type, or a float where FORMAT is empty."""
    if FORMAT != "":
        stored = fp8_to_half(stored, FORMAT, C)
    return stored.to(tl.float32)


@triton.jit
def e8m0_to_float(byte: Value) -> Value:
    exponent = byte.to(tl.int32)
    edge = ((exponent == 0) | (exponent == 255)).to(tl.int32)  # 2**-127, and NaN
    return (exponent << 23 | edge << 22).to(tl.float32, bitcast=True)


@triton.jit
def float_to_fp8(x: Value, FORMAT: tl.constexpr) -> Value:
    """Round to nearest even, and saturate."""
    FNUZ: tl.constexpr = FORMAT == "e4m3fnuz" or FORMAT == "e5m2fnuz"
    MANTISSA: tl.constexpr = 3 if FORMAT == "e4m3fn" or FORMAT == "e4m3fnuz" else 2
    BIAS: tl.constexpr = (7 if MANTISSA == 3 else 15) + (1 if FNUZ else 0)
    LARGEST: tl.constexpr = 57344.0 if MANTISSA == 2 else (240.0 if FNUZ else 448.0)
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    rounded = bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)
    normal = (rounded >> DROPPED) - ((127 - BIAS) << MANTISSA)
    # Adding 2**23 leaves a whole number, rounded to even, in the low bits.
    subnormal = (size * (1 << (BIAS - 1 + MANTISSA)) + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where((bits >> 23) > 127 - BIAS, normal, subnormal)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:
        sign = tl.where(code == 0, 0, sign)  # Negative zero is their NaN.
    return tl.where(x != x, 0x80 if FNUZ else 0x7F, code | sign).to(tl.uint8)


@triton.jit
def half_range_scale(largest: Value) -> Value:
    """A power of two that brings `largest` near 2**14, and its inverse. It lets a bfloat16 q be float16, exactly."""
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 27), 254)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 14) << 23).to(tl.float32, bitcast=True)
