// Plain C++ on 128-bit vectors, which become NEON on Arm and SSE2 on x86.
#include "target.h"

namespace attn_hal {
namespace {
#include "simd_generic.h"
#include "operands_float.h"
#include "multiply_vectors.h"
#include "../kernel/kernel.h"
}  // namespace

const Engine kGenericEngine = ATTN_HAL_ENGINE;

}  // namespace attn_hal
