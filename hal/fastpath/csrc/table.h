// Recognises a repeated request by its geometry, as hal/geometry.py does, and finds its kernel.
#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "runner.h"

namespace attn_hal {

// Everything about a request but its tensors' addresses and values.
class Fingerprint {
 public:
  static constexpr int kMaxFields = 64, kMaxDim = 4;

  void add(uint64_t word) {
    words_[size_++] = word;
    sum_ += word;
    sum_of_sums_ += sum_;
  }

  uint64_t hash() const { return sum_ ^ sum_of_sums_ << 16; }
  const uint64_t* begin() const { return words_; }
  const uint64_t* end() const { return words_ + size_; }

 private:
  uint64_t words_[kMaxFields * (2 * kMaxDim + 6)], sum_ = 0, sum_of_sums_ = 0;
  int size_ = 0;
};

class Table {
 public:
  // The number of fields, how many of the first are tensors, a bit for each whose alignment matters, the page table's
  // position, and the most requests to remember.
  explicit Table(const std::vector<Object>& arguments)
      : fields_(arguments.at(0).integer()),
        tensors_(arguments.at(1).integer()),
        aligned_(arguments.at(2).integer()),
        page_table_(arguments.at(3).integer()),
        capacity_(arguments.at(4).integer()) {
    require_connection();
    if (fields_ > Fingerprint::kMaxFields) raise(PyExc_ValueError, "too many fields");
  }

  // The kernel's results, or None for a request that is not known.
  Object serve(PyObject* request) const {
    Fingerprint print;
    const Entry* const entry = describe(request, print) ? find(print) : nullptr;
    if (!entry) return Object::share(Py_None);
    const Object kernel = entry->kernel;  // Another thread may clear the table while it runs.
    if (Py_TYPE(kernel.get()) == Boxed<Runner>::type) return Boxed<Runner>::of(kernel.get()).run(request);
    return kernel(torch->as_request(request).get());
  }

  // The request must have been validated. False if it holds something that only Python can compare.
  bool remember(PyObject* request, PyObject* kernel) {
    if (!is_request(request)) return false;
    for (Py_ssize_t position = 0; position < tensors_; ++position) {
      const Handle tensor = torch->handle_of(PyTuple_GetItem(request, position));
      if (tensor && !is_dense(torch->dispatch_keys(tensor))) dense_keys_.push_back(torch->dispatch_keys(tensor));
    }
    Fingerprint print;
    if (!describe(request, print)) return false;
    if (find(print)) return true;
    ages_.push_back(&*entries_.emplace(print.hash(), Entry{{print.begin(), print.end()}, Object::share(kernel)}));
    if (ages_.size() > capacity_) forget_oldest();
    return true;
  }

 private:
  struct Entry {
    std::vector<uint64_t> words;
    Object kernel;
  };

  enum Kind : uint64_t { kTensor, kIdentity, kInteger, kFloat };

  const Entry* find(const Fingerprint& print) const {
    for (auto [each, end] = entries_.equal_range(print.hash()); each != end; ++each) {
      const auto& words = each->second.words;
      if (std::equal(words.begin(), words.end(), print.begin(), print.end())) return &each->second;
    }
    return nullptr;
  }

  // One leaves as one comes, so no call pays for many, and Python's collector sees no growth.
  void forget_oldest() {
    auto oldest = entries_.equal_range(ages_.front()->first).first;
    while (&*oldest != ages_.front()) ++oldest;
    ages_.pop_front();
    // Freeing a kernel can run any Python, so it waits until the table is whole again.
    const auto forgotten = entries_.extract(oldest);
  }

  bool is_request(PyObject* request) const { return PyTuple_Check(request) && PyTuple_Size(request) == fields_; }

  bool is_dense(uint64_t keys) const { return std::count(dense_keys_.begin(), dense_keys_.end(), keys); }

  bool describe(PyObject* request, Fingerprint& print) const {
    if (!is_request(request)) return false;
    const bool tracks_gradients = torch->grad_is_enabled();
    for (Py_ssize_t position = 0; position < fields_; ++position) {
      PyObject* const field = PyTuple_GetItem(request, position);
      if (field == Py_None) continue;
      if (position >= tensors_) {
        if (!describe_option(field, position, print)) return false;
      } else if (!describe_tensor(field, position, print) || (tracks_gradients && needs_gradient(field))) {
        return false;
      }
    }
    return true;
  }

  // Only Python can say, which is slow, so integers are not asked.
  static bool needs_gradient(PyObject* tensor) {
    const int32_t dtype = ask(torch->dtype, torch->handle_of(tensor));
    if (dtype == torch->int32 || dtype == torch->uint8) return false;
    return Object::steal(PyObject_GetAttr(tensor, torch->requires_grad.get())).get() != Py_False;
  }

  static bool describe_option(PyObject* option, uint64_t position, Fingerprint& print) {
    Kind kind = kIdentity;
    uint64_t value = reinterpret_cast<uintptr_t>(option);
    if (PyLong_CheckExact(option)) {
      int overflow;
      kind = kInteger, value = PyLong_AsLongLongAndOverflow(option, &overflow);
      if (overflow) return false;
    } else if (PyFloat_CheckExact(option)) {
      const double number = PyFloat_AsDouble(option);
      kind = kFloat, std::memcpy(&value, &number, sizeof value);
    } else if (!PyBool_Check(option) && reinterpret_cast<PyObject*>(Py_TYPE(option)) != torch->op_type.get()) {
      return false;
    }
    print.add(position << 2 | kind);
    print.add(value);
    return true;
  }

  bool describe_tensor(PyObject* field, int64_t position, Fingerprint& print) const {
    const Handle tensor = torch->handle_of(field);
    // A sparse or nested tensor can't even be asked for its strides.
    if (!tensor || !is_dense(torch->dispatch_keys(tensor))) return false;
    const int64_t dim = ask(torch->dim, tensor);
    void* address;
    if (dim > Fingerprint::kMaxDim || torch->data_ptr(tensor, &address)) return false;
    const uint64_t misalignment = aligned_ >> position & 1 ? reinterpret_cast<uintptr_t>(address) & 15 : 0;
    const int32_t device = ask(torch->device_type, tensor);
    print.add(dim << 16 | misalignment << 12 | (address == nullptr) << 11 | position << 2 | kTensor);
    print.add(uint64_t{static_cast<uint32_t>(ask(torch->device_index, tensor))} << 32 | device << 16 |
              ask(torch->dtype, tensor));
    const int64_t *const sizes = ask(torch->sizes, tensor), *const strides = ask(torch->strides, tensor);
    for (int64_t axis = 0; axis < dim; ++axis) print.add(sizes[axis]), print.add(strides[axis]);
    if (position == page_table_ && dim == 2 && device != torch->cpu && (sizes[0] <= 1 || strides[0] > sizes[1])) {
      // The end of its storage bounds its last row. Its entries are int32.
      print.add(ask(torch->storage_bytes, tensor) / 4 - ask(torch->storage_offset, tensor));
    }
    return true;
  }

  const Py_ssize_t fields_, tensors_;
  const uint64_t aligned_;
  const int64_t page_table_;
  const size_t capacity_;
  std::vector<uint64_t> dense_keys_;  // Those of the tensors that have passed validation.
  std::unordered_multimap<uint64_t, Entry> entries_;
  std::deque<const std::pair<const uint64_t, Entry>*> ages_;
};

}  // namespace attn_hal
