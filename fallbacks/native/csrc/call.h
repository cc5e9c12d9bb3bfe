// The library's C boundary. fallbacks/native/abi.py mirrors these structs field for field.
#pragma once

#include <cstdint>

namespace attn_hal {

// Raise it with any change to this file or to sparse_calls.h, so that a stale build is refused.
constexpr int64_t kAbiVersion = 5;

enum class Format : int64_t { bf16, f16, f32, e4m3fn, e4m3fnuz, e5m2, e5m2fnuz, packed656 };
enum class Isa : int64_t { generic, neon, avx2, avx512, amx };
enum class Status : int64_t { ok, bad_index, out_of_memory };

// In bytes. In a paged cache `batch` steps over pages. An axis that a tensor lacks has a stride of 0.
struct Strides {
  int64_t batch, token, head;

  int64_t offset(int64_t b, int64_t t, int64_t h) const { return b * batch + t * token + h * head; }
};

// Entry points into the thread pool that torch already has. The first that is not null is used.
struct Pool {
  int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  void (*gomp_parallel)(void (*)(void*), void*, unsigned, unsigned);
};

struct Call {
  // These change from call to call. An absent tensor is null, and so may an empty one be.
  char *out, *lse, *max_logits;
  const char *q, *k, *v, *qv, *q_descale, *k_descale, *v_descale, *sinks;
  const int32_t *page_table, *seqused_k, *cu_seqlens_q, *cu_seqlens_k, *seqused_q, *cache_batch_idx, *cache_leftpad;
  const int32_t *indices, *topk_length;
  const char *alibi_slopes, *mm_prefix_range;
  int64_t threads;

  // These are fixed by the call's geometry.
  Pool pool;
  Isa isa;
  Format q_format, kv_format, out_format, sinks_format;
  Strides q_strides, k_strides, v_strides, qv_strides, out_strides, lse_strides, indices_strides;
  Strides q_descale_strides, k_descale_strides, v_descale_strides;
  Strides alibi_slopes_strides, mm_prefix_range_strides;  // A range counts as a token.
  int64_t ranges, span_left;                              // How far back a query sees within a range; -1 is all of it.
  int64_t batch, heads, kv_heads;
  int64_t dim, dim_qv, dim_v;  // `dim` is 0 under only_qv, `dim_qv` without qv.
  int64_t queries;             // Per sequence, or in all if they are varlen.
  int64_t cache_rows;          // Rows of the dense cache or of the page table.
  int64_t capacity;            // Keys that such a row holds, or all the varlen keys.
  int64_t uniform_length;      // -1 if not given.
  int64_t pages, page_size;    // `page_size` is 0 unless keys are found through a table or indices.
  int64_t table_stride;        // In entries.
  int64_t topk;                // -1 unless the call is sparse.
  int64_t window_left, window_right, chunk;
  int64_t v_in_k;  // V is the first columns of K.
  int64_t sinks_in_lse;
  int64_t invariant;  // A row's bits depend only on its query and the keys that it sees.
  int64_t shares_prefixes;
  double scale, softcap, empty_lse;
  double lse_unit;  // 1, or log2(e) for base 2.

  int64_t group() const { return heads / kv_heads; }
  bool sparse() const { return topk >= 0; }
};

// Two partial results to combine. The outputs may be the inputs.
struct MergeCall {
  int64_t threads;
  const char *v_a, *s_a, *v_b, *s_b;
  char *v_merged, *s_merged;

  Pool pool;
  Isa isa;
  Format v_format, s_a_format, s_b_format, s_merged_format;
  Strides v_a_strides, s_a_strides, v_b_strides, s_b_strides, v_merged_strides, s_merged_strides;
  int64_t tokens, heads, dim;
  double lse_unit;
};

}  // namespace attn_hal
