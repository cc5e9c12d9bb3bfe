// 128-bit vectors, with only what every CPU of the architecture has: NEON on aarch64, and elsewhere plain C++.
#include "target.h"

namespace attn_hal {
namespace {
#ifdef ATTN_HAL_ARM
#include "simd_neon.h"
#else
#include "simd_generic.h"
#endif
#include "operands_float.h"
#include "multiply_vectors.h"
#include "../kernel/kernel.h"
}  // namespace

const Engine kGenericEngine = ATTN_HAL_ENGINE;

}  // namespace attn_hal
