// Threads and scratch memory.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <thread>

#include "call.h"
#include "engine.h"
#include "formats.h"

#ifdef ATTN_HAL_X86
#include <xmmintrin.h>
#endif

namespace attn_hal {

// Flushes subnormal results to zero while it lives: each tiny p would take a microcode assist. It also
// makes every thread round alike, whatever its owner had set.
class FloatMode {
#ifdef ATTN_HAL_X86
 public:
  FloatMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#elif defined(ATTN_HAL_ARM)  // Subnormals cost nothing here.
 public:
  FloatMode() { __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, xzr" : "=r"(saved_) : : "memory"); }
  ~FloatMode() { __asm__ volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }

 private:
  uint64_t saved_;
#endif
};

// Calls `work(worker)` with distinct numbers below `workers`, at least once. The pool may give fewer threads than that
// (one, inside another parallel region), so `work` must draw from a shared queue.
template <class Work>
void run_workers(const Pool& pool, int64_t workers, const Work& work) {
  struct Team {
    const Work& work;
    int64_t workers;
    std::atomic<int64_t> joined{0};

    void run(int64_t worker) const {
      [[maybe_unused]] const FloatMode mode;
      if (worker < workers) work(worker);
    }
  } team{work, workers};
  if (workers > 1 && pool.torch_parallel_for) {
    const auto entry = [](int64_t first, int64_t, void* team) { static_cast<Team*>(team)->run(first); };
    if (pool.torch_parallel_for(0, workers, 1, entry, &team) == 0) return;
  } else if (workers > 1 && pool.gomp_parallel) {
    const auto entry = [](void* team) { static_cast<Team*>(team)->run(static_cast<Team*>(team)->joined++); };
    return pool.gomp_parallel(entry, &team, 0, 0);  // All its threads: libgomp ends those that a team leaves out.
  }
  team.run(0);
}

inline void wait_until_reaches(const std::atomic<int64_t>& counter, int64_t target) {
  for (int spins = 0; counter.load(std::memory_order_acquire) < target; ++spins) {
    if (spins > 4096) std::this_thread::yield();
#ifdef ATTN_HAL_X86
    _mm_pause();
#endif
  }
}

// Memory kept from one call to the next, since faulting it in would cost more than a short call does.
class Scratch {
 public:
  ~Scratch() { release(); }

  char* reserve(int64_t bytes) {
    if (bytes <= size_) return data_;
    release();
    const int64_t size = round_up(bytes, kHugePage);
    void* data = nullptr;
    if (posix_memalign(&data, kHugePage, size) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(data, size, MADV_HUGEPAGE);
#endif
    size_ = size;
    return data_ = static_cast<char*>(data);
  }

  void release_if_above(int64_t bytes) {
    if (size_ > bytes) release();
  }

 private:
  static constexpr int64_t kHugePage = 2 << 20;

  void release() {
    std::free(data_);
    data_ = nullptr;
    size_ = 0;
  }

  char* data_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace attn_hal
