// The kernels, compiled once for each instruction set, and the choice among them.
#pragma once

#include <cstdint>

#include "call.h"
#include "queue.h"
#include "schedule.h"
#include "sparse_calls.h"

#if defined(__x86_64__)
#define ATTN_HAL_X86 1
// Older compilers know neither AVX-512 BF16 nor AMX.
#if defined(__clang__) ? __clang_major__ >= 12 : __GNUC__ >= 11
#define ATTN_HAL_X86_BF16 1
#endif
#elif defined(__aarch64__)
#define ATTN_HAL_ARM 1
#if defined(__linux__) && (defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 11)
#define ATTN_HAL_ARM_BF16 1
#endif
#endif

namespace attn_hal {

struct Engine {
  int64_t (*workspace_bytes)(const Call&, const Schedule&);
  void (*attend)(const Call&, const Schedule&, Queue&, char* workspace, char* partials);
  void (*combine)(const Call&, const Schedule&, const Combine&, char* partials);
  void (*merge_states)(const MergeCall&, Span rows);
  int64_t (*logits_workspace_bytes)(const LogitsCall&, int64_t most_queries);
  void (*fill_logits)(const LogitsCall&, const LogitsTask&, char* workspace);
  void (*gather_tokens)(const GatherCall&, int64_t row);
};

// The first three multiply in float32, the rest in bfloat16.
extern const Engine kGenericEngine, kAvx2Engine, kAvx512Engine, kAvx512Bf16Engine, kAmxEngine, kNeonBf16Engine;

// The best instruction set, no higher than `cap`, that this process may use.
Isa best_isa(Isa cap);

// `isa` must have come from `best_isa`.
const Engine& choose_engine(Isa isa, Format result);

}  // namespace attn_hal
