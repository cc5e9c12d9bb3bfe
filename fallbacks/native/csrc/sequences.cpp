#include "sequences.h"

#include "formats.h"

namespace attn_hal {
namespace {

bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

bool offsets_rise(const int32_t* offsets, int64_t batch, int64_t limit) {
  return offsets[0] >= 0 && offsets[batch] <= limit && std::is_sorted(offsets, offsets + batch + 1);
}

bool read_queries(const Call& call, Sequence& sequence) {
  const int64_t b = sequence.batch;
  sequence.first_query = call.cu_seqlens_q ? call.cu_seqlens_q[b] : 0;
  const int64_t room = call.cu_seqlens_q ? call.cu_seqlens_q[b + 1] - sequence.first_query : call.queries;
  sequence.queries = call.seqused_q ? call.seqused_q[b] : room;
  sequence.padding = room - sequence.queries;
  return within(sequence.queries, 0, room);
}

// Entries before the first visible key are never read: engines free the pages behind a window.
bool pages_exist(const Call& call, const Sequence& sequence) {
  const int64_t first = sequence.first_key + visible_keys(call, sequence, 0).begin;
  const int64_t end = ceil_div(sequence.first_key + sequence.keys, call.page_size);
  const int32_t last_page = std::min<int64_t>(call.pages - 1, INT32_MAX);
  uint32_t signs = 0;  // With no branch, this is done on vectors.
  for (int64_t entry = first / call.page_size; entry < end; ++entry) {
    const uint32_t page = sequence.lookup[entry];
    signs |= page | (last_page - page);
  }
  return signs <= INT32_MAX && call.pages > 0;
}

bool read_keys(const Call& call, Sequence& sequence) {
  const int64_t b = sequence.batch;
  const bool paged = call.page_size > 0, varlen = call.cu_seqlens_k && !paged;
  int64_t length = call.cu_seqlens_k ? call.cu_seqlens_k[b + 1] - call.cu_seqlens_k[b] : call.capacity;
  const int64_t room = varlen ? length : call.capacity;
  if (call.uniform_length >= 0) length = call.uniform_length;
  if (call.seqused_k) length = call.seqused_k[b];
  const int64_t left_padding = call.cache_leftpad ? call.cache_leftpad[b] : 0;
  if (!within(length, 0, room) || !within(left_padding, 0, length)) return false;
  sequence.first_key = (varlen ? call.cu_seqlens_k[b] : 0) + left_padding;
  sequence.keys = length - left_padding;
  if (varlen) return true;
  sequence.cache_row = call.cache_batch_idx ? call.cache_batch_idx[b] : b;
  if (!within(sequence.cache_row, 0, call.cache_rows - 1)) return false;
  if (!paged || sequence.keys == 0 || sequence.queries == 0) return true;
  sequence.lookup = call.page_table + sequence.cache_row * call.table_stride;
  return pages_exist(call, sequence);
}

void read_sparse(const Call& call, std::vector<Sequence>& sequences) {
  for (int64_t b = 0; b < call.batch; ++b) {
    const int64_t keys = call.topk_length ? std::clamp<int64_t>(call.topk_length[b], 0, call.topk) : call.topk;
    for (int64_t query = 0; query < call.queries; ++query) {
      const int64_t first_index = call.indices_strides.offset(b, query, 0) / int64_t{sizeof(int32_t)};
      sequences.push_back({b, query, 1, 0, 0, keys, 0, keys ? call.indices + first_index : nullptr});
    }
  }
}

}  // namespace

bool read_sequences(const Call& call, std::vector<Sequence>& sequences) {
  sequences.reserve(call.batch);
  if (call.sparse()) {
    read_sparse(call, sequences);
    return true;
  }
  if (call.cu_seqlens_q && !offsets_rise(call.cu_seqlens_q, call.batch, call.queries)) return false;
  const int64_t most_keys = call.page_size > 0 ? INT32_MAX : call.capacity;
  if (call.cu_seqlens_k && !offsets_rise(call.cu_seqlens_k, call.batch, most_keys)) return false;
  for (int64_t b = 0; b < call.batch; ++b) {
    Sequence sequence{};
    sequence.batch = b;
    if (!read_queries(call, sequence) || !read_keys(call, sequence)) return false;
    sequences.push_back(sequence);
  }
  return true;
}

}  // namespace attn_hal
