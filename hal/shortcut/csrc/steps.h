// The steps of a recipe. hal/shortcut/recipe.py describes each, under the same name.
#pragma once

#include <memory>
#include <string>

#include "torch.h"

namespace attn_hal {

// The tensors of one run. Steps name them by number.
class Slots {
 public:
  static constexpr int64_t kCount = 64, kNone = -1;

  Slots() = default;
  Slots(const Slots&) = delete;

  ~Slots() {
    for (uint64_t left = owned_; left; left &= left - 1) torch->delete_handle(handles_[__builtin_ctzll(left)]);
  }

  Handle operator[](int64_t slot) const { return handles_[slot]; }
  void borrow(int64_t slot, Handle tensor) { handles_[slot] = tensor; }
  void own(int64_t slot, Handle tensor) { handles_[slot] = tensor, owned_ |= uint64_t{1} << slot; }

  static int64_t parse(const Object& slot) {
    if (slot.is_none()) return kNone;
    if (slot.integer() < 0 || slot.integer() >= kCount) raise(PyExc_ValueError, "no such slot");
    return slot.integer();
  }

 private:
  Handle handles_[kCount] = {};
  uint64_t owned_ = 0;
};

struct Step {
  virtual ~Step() = default;
  // False if it failed. It runs without the GIL.
  virtual bool run(Slots& slots, void* stream) const = 0;
};

// Where a step puts a tensor that it makes, and its shape.
struct Made {
  explicit Made(const Object& step)
      : slot(Slots::parse(step.attribute("slot"))),
        sizes(step.attribute("sizes").integers()),
        strides(step.attribute("strides").integers()) {}

  int64_t slot;
  std::vector<int64_t> sizes, strides;
};

class Allocate : public Step {
 public:
  explicit Allocate(const Object& step) : made_(step), beside_(Slots::parse(step.attribute("beside"))) {
    dtype_ = ask(torch->dtype, torch->handle_of(step.attribute("dtype_sample").get()));
  }

  bool run(Slots& slots, void*) const override {
    Handle tensor;
    if (torch->empty(made_.sizes.size(), made_.sizes.data(), made_.strides.data(), dtype_,
                     ask(torch->device_type, slots[beside_]), ask(torch->device_index, slots[beside_]), &tensor)) {
      return false;
    }
    return slots.own(made_.slot, tensor), true;
  }

 private:
  Made made_;
  int64_t beside_;
  int32_t dtype_;
};

class View : public Step {
 public:
  explicit View(const Object& step) : made_(step), source_(Slots::parse(step.attribute("source"))) {}

  bool run(Slots& slots, void*) const override {
    Handle tensor;
    if (torch->view(slots[source_], made_.sizes.size(), made_.sizes.data(), made_.strides.data(), 0, &tensor)) {
      return false;
    }
    return slots.own(made_.slot, tensor), true;
  }

 private:
  Made made_;
  int64_t source_;
};

class Copy : public Step {
 public:
  explicit Copy(const Object& step)
      : target_(Slots::parse(step.attribute("target"))), source_(Slots::parse(step.attribute("source"))) {}

  bool run(Slots& slots, void*) const override { return !torch->copy(slots[target_], slots[source_], 0); }

 private:
  int64_t target_, source_;
};

// In torch's stable calling convention a value is one word, and an optional one is null or points at its word. The
// receiver frees what it is given.
class CallOp : public Step {
 public:
  explicit CallOp(const Object& step)
      : name_(text(step.attribute("name"))),
        overload_(text(step.attribute("overload"))),
        arguments_(values(step.attribute("arguments"))),
        results_(values(step.attribute("results"))),
        returns_list_(step.attribute("returns_list").integer()) {}

  bool run(Slots& slots, void*) const override {
    uint64_t stack[kMaxValues], *top = stack;
    for (const Value& argument : arguments_) {
      const uint64_t word = argument.slot == Slots::kNone
                                ? argument.word
                                : reinterpret_cast<uint64_t>(ask(torch->new_handle, slots[argument.slot]));
      *top++ = argument.boxed ? reinterpret_cast<uint64_t>(new uint64_t(word)) : word;
    }
    if (torch->call(name_.c_str(), overload_.c_str(), stack, kAbi)) return false;
    if (returns_list_ && !unpack_list(stack)) return false;
    bool complete = true;
    for (size_t i = 0; i < results_.size(); ++i) complete &= keep(results_[i], stack[i], slots);
    return complete;
  }

 private:
  static constexpr size_t kMaxValues = 64;
  static constexpr uint64_t kAbi = uint64_t{2} << 56 | uint64_t{10} << 48;

  struct Value {
    int64_t slot;
    uint64_t word;
    bool boxed;
  };

  static std::string text(const Object& encoded) {
    const std::vector<char> bytes = encoded.bytes();
    return {bytes.begin(), bytes.end()};
  }

  static std::vector<Value> values(const Object& given) {
    std::vector<Value> values;
    for (const Object& value : given.items()) {
      values.push_back({Slots::parse(value.attribute("slot")), static_cast<uint64_t>(value.attribute("word").integer()),
                        value.attribute("boxed").integer() != 0});
    }
    if (values.size() > kMaxValues) raise(PyExc_ValueError, "too many values");
    return values;
  }

  // Replaces the list on the stack by its items.
  bool unpack_list(uint64_t* stack) const {
    void* const list = reinterpret_cast<void*>(stack[0]);
    size_t size = 0;
    const bool expected = !torch->list_size(list, &size) && size == results_.size();
    for (size_t i = 0; expected && i < size; ++i) torch->list_item(list, i, stack + i);
    torch->delete_list(list);
    return expected;
  }

  static bool keep(const Value& result, uint64_t word, Slots& slots) {
    if (result.boxed && word) word = *std::unique_ptr<uint64_t>(reinterpret_cast<uint64_t*>(word));
    if (word) slots.own(result.slot, reinterpret_cast<Handle>(word));
    return word || result.word;  // The result's word says whether it was None when recorded.
  }

  std::string name_, overload_;
  std::vector<Value> arguments_, results_;
  bool returns_list_;
};

class Launch : public Step {
 public:
  explicit Launch(const Object& step)
      : launch_(reinterpret_cast<LaunchKernel>(step.attribute("launcher").integer())),
        function_(reinterpret_cast<void*>(step.attribute("function").integer())),
        block_(step.attribute("block").bytes()) {
    const std::vector<char> config = step.attribute("config").bytes();
    if (config.size() != sizeof config_ || block_.size() > kMaxBlock) raise(PyExc_ValueError, "not a CUDA launch");
    std::memcpy(&config_, config.data(), sizeof config_);
    for (const Object& each : step.attribute("pointers").items()) {
      const Pointer pointer{static_cast<size_t>(each.attribute("at").integer()), Slots::parse(each.attribute("slot")),
                            each.attribute("offset").integer()};
      if (pointer.at + sizeof(void*) > block_.size()) raise(PyExc_ValueError, "a pointer lies outside the block");
      pointers_.push_back(pointer);
    }
  }

  bool run(Slots& slots, void* stream) const override {
    alignas(16) char block[kMaxBlock];
    size_t size = block_.size();
    std::memcpy(block, block_.data(), size);
    for (const Pointer& pointer : pointers_) {
      void* start;
      if (torch->data_ptr(slots[pointer.slot], &start)) return false;
      const uintptr_t address = reinterpret_cast<uintptr_t>(start) + pointer.offset;
      std::memcpy(block + pointer.at, &address, sizeof address);
    }
    Config config = config_;
    config.stream = stream;
    void* extra[] = {reinterpret_cast<void*>(kBufferPointer), block, reinterpret_cast<void*>(kBufferSize), &size,
                     nullptr};
    return !launch_(&config, function_, nullptr, extra);
  }

 private:
  // From cuda.h: CUlaunchConfig, cuLaunchKernelEx, and the tags of its last argument.
  struct Config {
    unsigned grid[3], block[3], shared_memory;
    void *stream, *attributes;
    unsigned attribute_count;
  };
  using LaunchKernel = int (*)(const Config*, void* function, void** parameters, void** extra);
  static constexpr uintptr_t kBufferPointer = 1, kBufferSize = 2;
  static constexpr size_t kMaxBlock = 4096;

  struct Pointer {
    size_t at;
    int64_t slot, offset;
  };

  LaunchKernel launch_;
  void* function_;
  Config config_;
  std::vector<char> block_;
  std::vector<Pointer> pointers_;
};

inline std::unique_ptr<Step> parse_step(const Object& step) {
  const Object kind = Object::share(reinterpret_cast<PyObject*>(Py_TYPE(step.get()))).attribute("__name__");
  const auto is = [&](const char* name) { return PyUnicode_CompareWithASCIIString(kind.get(), name) == 0; };
  if (is("Allocate")) return std::make_unique<Allocate>(step);
  if (is("View")) return std::make_unique<View>(step);
  if (is("Copy")) return std::make_unique<Copy>(step);
  if (is("CallOp")) return std::make_unique<CallOp>(step);
  if (is("Launch")) return std::make_unique<Launch>(step);
  raise(PyExc_TypeError, "not a step");
}

}  // namespace attn_hal
