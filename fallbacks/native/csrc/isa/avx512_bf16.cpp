// AVX-512 BF16.
#include "target.h"

#ifdef ATTN_HAL_X86_BF16
namespace attn_hal {
namespace {
ATTN_HAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")
#include "simd_avx512.h"
#include "operands_avx512_bf16.h"
#include "multiply_vectors.h"
#include "../kernel/kernel.h"
ATTN_HAL_END_TARGET
}  // namespace

const Engine kAvx512Bf16Engine = ATTN_HAL_ENGINE;

}  // namespace attn_hal
#endif
