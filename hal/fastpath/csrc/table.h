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

  // Whether a word is fixed for a layer, is the size of an axis, or is neither.
  enum Role : uint8_t { kLayer, kSize, kRest };

  void add(uint64_t word, Role role) {
    roles_[size_] = role;
    words_[size_++] = word;
    sum_ += word;
    sum_of_sums_ += sum_;
  }

  uint64_t hash() const { return sum_ ^ sum_of_sums_ << 16; }
  const uint64_t* begin() const { return words_; }
  const uint64_t* end() const { return words_ + size_; }

  std::vector<uint64_t> words(Role role) const {
    std::vector<uint64_t> chosen;
    chosen.reserve(size_);
    for (int i = 0; i < size_; ++i) {
      if (roles_[i] == role) chosen.push_back(words_[i]);
    }
    return chosen;
  }

 private:
  static constexpr int kMaxWords = 1 + kMaxFields * (2 * kMaxDim + 4);
  uint64_t words_[kMaxWords], sum_ = 0, sum_of_sums_ = 0;
  Role roles_[kMaxWords];
  int size_ = 0;
};

class Table {
 public:
  // A bit for each position that holds a length, a bit for each of those that no kernel reads, and the most requests
  // to remember.
  explicit Table(const std::vector<Object>& arguments)
      : per_step_(arguments.at(0).integer()), unread_(arguments.at(1).integer()), capacity_(arguments.at(2).integer()) {
    require_connection();
  }

  // The kernel's results, or None for a request that is not known.
  Object serve(PyObject* request) const {
    Fingerprint print;
    const Entry* const entry = describe(request, print) ? find(print) : nullptr;
    if (!entry) return Object::share(Py_None);
    const Object kernel = entry->kernel;  // Another thread may clear the table while it runs.
    if (Py_TYPE(kernel.get()) == Boxed<Runner>::type) return Boxed<Runner>::of(kernel.get()).run(request);
    return kernel(request);
  }

  // The layer's key, and 0 followed by every tensor's shape. None if the request holds something that only Python can
  // compare, or something that validation may turn away whatever the layer.
  Object layer_of(PyObject* request) const {
    Fingerprint print;
    if (!describe(request, print)) return Object::share(Py_None);
    const std::vector<uint64_t> layer = print.words(Fingerprint::kLayer), sizes = print.words(Fingerprint::kSize);
    Object shapes = Object::steal(PyTuple_New(sizes.size() + 1));
    for (size_t i = 0; i <= sizes.size(); ++i) {
      PyTuple_SetItem(shapes.get(), i, Object::steal(PyLong_FromLongLong(i ? sizes[i - 1] : 0)).release());
    }
    const Py_ssize_t bytes = layer.size() * sizeof(uint64_t);
    return Object::steal(Py_BuildValue("y#O", reinterpret_cast<const char*>(layer.data()), bytes, shapes.get()));
  }

  // The request must have been validated. False if it holds something that only Python can compare.
  bool remember(PyObject* request, PyObject* kernel) {
    if (!is_request(request)) return false;
    for (Py_ssize_t position = 0; position < PyTuple_Size(request); ++position) {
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

  enum Kind : uint64_t { kTensor, kHash, kInteger, kFloat };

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

  static bool is_request(PyObject* request) {
    return PyTuple_Check(request) && PyTuple_Size(request) <= Fingerprint::kMaxFields;
  }

  bool is_dense(uint64_t keys) const { return std::count(dense_keys_.begin(), dense_keys_.end(), keys); }

  bool describe(PyObject* request, Fingerprint& print) const {
    if (!is_request(request)) return false;
    print.add(reinterpret_cast<uintptr_t>(Py_TYPE(request)), Fingerprint::kLayer);
    const bool tracks_gradients = torch->grad_is_enabled();
    for (Py_ssize_t position = 0, fields = PyTuple_Size(request); position < fields; ++position) {
      PyObject* const field = PyTuple_GetItem(request, position);
      if (field == Py_None) continue;
      if (const Handle tensor = torch->handle_of(field)) {
        if (!describe_tensor(tensor, position, print) || (tracks_gradients && needs_gradient(field))) return false;
      } else if (!describe_option(field, position, print)) {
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

  bool describe_option(PyObject* option, uint64_t position, Fingerprint& print) const {
    Kind kind = kHash;
    uint64_t value;
    if (PyLong_CheckExact(option)) {
      int overflow;
      kind = kInteger, value = PyLong_AsLongLongAndOverflow(option, &overflow);
      if (overflow) return false;
    } else if (PyBool_Check(option)) {
      value = option == Py_True;
    } else if (PyFloat_Check(option)) {
      const double number = PyFloat_AsDouble(option);
      kind = kFloat, std::memcpy(&value, &number, sizeof value);
    } else if (PyUnicode_Check(option)) {
      value = PyObject_Hash(option);
      if (PyErr_Occurred()) throw PythonError{};
    } else {
      return false;
    }
    const bool is_length = per_step_ >> position & 1;
    if (is_length && (kind != kInteger || value > INT32_MAX)) return false;
    print.add(position << 2 | kind, Fingerprint::kLayer);
    if (!(unread_ >> position & 1)) print.add(value, is_length ? Fingerprint::kRest : Fingerprint::kLayer);
    return true;
  }

  bool describe_tensor(Handle tensor, int64_t position, Fingerprint& print) const {
    // A sparse or nested tensor can't even be asked for its strides.
    if (!is_dense(torch->dispatch_keys(tensor))) return false;
    const int64_t dim = ask(torch->dim, tensor);
    void* address;
    if (dim > Fingerprint::kMaxDim || torch->data_ptr(tensor, &address)) return false;
    const int32_t device = ask(torch->device_type, tensor), dtype = ask(torch->dtype, tensor);
    const uint64_t device_index = static_cast<uint32_t>(ask(torch->device_index, tensor));
    const int64_t *const sizes = ask(torch->sizes, tensor), *const strides = ask(torch->strides, tensor);
    const bool unit_rows = dim == 0 || strides[dim - 1] == 1 || sizes[dim - 1] == 1;
    print.add(dim << 16 | unit_rows << 12 | (address == nullptr) << 11 | position << 2 | kTensor, Fingerprint::kLayer);
    print.add(device_index << 32 | device << 16 | dtype, Fingerprint::kLayer);
    if (dim > 2) print.add(reinterpret_cast<uintptr_t>(address) & 15, Fingerprint::kRest);
    int64_t span = 1;
    bool empty = false;
    for (int64_t axis = 0; axis < dim; ++axis) {
      print.add(sizes[axis], Fingerprint::kSize), print.add(strides[axis], Fingerprint::kRest);
      span += (sizes[axis] - 1) * strides[axis], empty |= sizes[axis] == 0;
    }
    const int64_t stored = ask(torch->storage_bytes, tensor) / torch->element_size(dtype);
    const int64_t extent = stored - ask(torch->storage_offset, tensor);
    if (dim == 2 && dtype == torch->int32 && device != torch->cpu && (sizes[0] <= 1 || strides[0] > sizes[1])) {
      print.add(extent, Fingerprint::kRest);  // The end of a page table's storage bounds its last row.
    }
    return empty || span <= extent;  // Its storage may have been resized.
  }

  const uint64_t per_step_, unread_;
  const size_t capacity_;
  std::vector<uint64_t> dense_keys_;  // Those of the tensors that have passed validation.
  std::unordered_multimap<uint64_t, Entry> entries_;
  std::deque<const std::pair<const uint64_t, Entry>*> ages_;
};

}  // namespace attn_hal
