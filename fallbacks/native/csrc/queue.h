// Hands a schedule's work to the threads, each piece once.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "schedule.h"

namespace attn_hal {

class Queue {
 public:
  Queue(const Schedule& schedule, int64_t workers)
      : schedule_(schedule), workers_(workers), tasks_done_(schedule.splits.size()) {}

  // Null once they have run out.
  const Task* take_task() { return take(schedule_.tasks, next_task_); }
  const Combine* take_combine() { return take(schedule_.combines, next_combine_); }

  // Whether a thread may take a task ahead of time and still leave one for each of the others.
  bool has_tasks_to_spare() const {
    return next_task_.load(std::memory_order_relaxed) + workers_ <= static_cast<int64_t>(schedule_.tasks.size());
  }

  void finish(const Task& task) {
    if (task.split >= 0) tasks_done_[task.split].fetch_add(1, std::memory_order_release);
  }

  const std::atomic<int64_t>& tasks_done(int64_t split) const { return tasks_done_[split]; }

 private:
  template <class Item>
  static const Item* take(const std::vector<Item>& items, std::atomic<int64_t>& next) {
    const size_t index = next.fetch_add(1, std::memory_order_relaxed);
    return index < items.size() ? &items[index] : nullptr;
  }

  const Schedule& schedule_;
  const int64_t workers_;
  std::vector<std::atomic<int64_t>> tasks_done_;
  alignas(kCacheLine) std::atomic<int64_t> next_task_{0};
  std::atomic<int64_t> next_combine_{0};
};

}  // namespace attn_hal
