// NEON with Arm's BF16 extension.
#include "target.h"

#ifdef ATTN_HAL_ARM_BF16
namespace attn_hal {
namespace {
#ifdef __clang__
ATTN_HAL_BEGIN_TARGET("bf16")
#else
ATTN_HAL_BEGIN_TARGET("arch=armv8.2-a+bf16")
#endif
#include "simd_neon.h"
#include "operands_neon_bf16.h"
#include "multiply_vectors.h"
#include "../kernel/kernel.h"
ATTN_HAL_END_TARGET
}  // namespace

const Engine kNeonBf16Engine = ATTN_HAL_ENGINE;

}  // namespace attn_hal
#endif
