// Operands in bfloat16, two to a word, on any CPU. operands_float.h says what each function is for.
#pragma once

#include "../kernel/numbers.h"

constexpr Format kOperandFormat = Format::bf16;
constexpr int64_t kPerWord = 2;

ATTN_HAL_INLINE void split_words(Floats words, Floats* operands) { operands[0] = words; }

ATTN_HAL_INLINE void load_step(Format /*bf16*/, const char* from, Floats* operands) { operands[0] = load(from); }

ATTN_HAL_INLINE void reorder_depth(Format /*bf16*/, float* /*operands*/) {}
