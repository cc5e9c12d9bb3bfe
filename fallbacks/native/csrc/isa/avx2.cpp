// AVX2 with FMA.
#include "target.h"

#ifdef ATTN_HAL_X86
namespace attn_hal {
namespace {
ATTN_HAL_BEGIN_TARGET("avx2,fma,f16c")
#include "simd_avx2.h"
#include "operands_float.h"
#include "multiply_vectors.h"
#include "../kernel/kernel.h"
ATTN_HAL_END_TARGET
}  // namespace

const Engine kAvx2Engine = ATTN_HAL_ENGINE;

}  // namespace attn_hal
#endif
