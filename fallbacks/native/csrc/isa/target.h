// Lets one file use an instruction set that the rest of the library may not assume.
//
// Each engine includes this first, then the kernel's headers inside an anonymous namespace between the two macros. So
// no inline function compiled for one instruction set can be linked into the code of another.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "../call.h"
#include "../engine.h"
#include "../formats.h"
#include "../schedule.h"
#include "../sequences.h"

#ifdef ATTN_HAL_X86
#include <immintrin.h>
#elif defined(ATTN_HAL_ARM)
#include <arm_neon.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#define ATTN_HAL_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define ATTN_HAL_BEGIN_TARGET(features) \
  ATTN_HAL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ATTN_HAL_END_TARGET ATTN_HAL_PRAGMA(clang attribute pop)
#else
#define ATTN_HAL_BEGIN_TARGET(features) ATTN_HAL_PRAGMA(GCC push_options) ATTN_HAL_PRAGMA(GCC target(features))
#define ATTN_HAL_END_TARGET ATTN_HAL_PRAGMA(GCC pop_options)
#endif

#define ATTN_HAL_INLINE inline __attribute__((always_inline))
#define ATTN_HAL_INLINE_LAMBDA __attribute__((always_inline))
#define ATTN_HAL_UNROLL ATTN_HAL_PRAGMA(GCC unroll 16)
#define ATTN_HAL_ENGINE \
  {workspace_bytes, attend, combine, merge_states, logits_workspace_bytes, fill_logits, gather_tokens}
