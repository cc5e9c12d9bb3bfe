// AMX-BF16 for the products, AVX-512 for the rest. Every CPU with AMX has VBMI and GFNI.
#include "target.h"

#ifdef ATTN_HAL_X86_BF16
namespace attn_hal {
namespace {
ATTN_HAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512bf16,avx512vbmi,gfni")
#define ATTN_HAL_HAS_BIT_MATRICES
#define ATTN_HAL_HAS_TILES
#include "simd_avx512.h"
#include "operands_avx512_bf16.h"
#include "multiply_tiles.h"
#include "../kernel/kernel.h"
ATTN_HAL_END_TARGET
}  // namespace

const Engine kAmxEngine = ATTN_HAL_ENGINE;

}  // namespace attn_hal
#endif
