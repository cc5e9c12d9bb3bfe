// AVX-512 in float32: for float16 and float32 calls, and for CPUs without AVX-512 BF16.
#include "target.h"

#ifdef ATTN_HAL_X86
namespace attn_hal {
namespace {
ATTN_HAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl")
#include "simd_avx512.h"
#include "operands_float.h"
#include "multiply_vectors.h"
#include "../kernel/kernel.h"
ATTN_HAL_END_TARGET
}  // namespace

const Engine kAvx512Engine = ATTN_HAL_ENGINE;

}  // namespace attn_hal
#endif
