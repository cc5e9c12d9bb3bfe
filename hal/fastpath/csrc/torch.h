// What is used of torch, which is not linked: its stable C functions, and two offsets that Python measures.
#pragma once

#include <cstring>

#include "objects.h"

namespace attn_hal {

// Points at an at::Tensor.
using Handle = void*;

struct Torch {
  template <class Value>
  using Getter = int (*)(Handle, Value*);

  Getter<void*> data_ptr;
  Getter<int64_t> dim, storage_bytes, storage_offset;
  Getter<int64_t*> sizes, strides;
  Getter<int32_t> dtype, device_type, device_index;
  int (*delete_handle)(Handle);
  bool (*grad_is_enabled)();
  size_t (*element_size)(int32_t dtype);
  int (*empty)(int64_t dim, const int64_t* sizes, const int64_t* strides, int32_t dtype, int32_t device_type,
               int32_t device_index, Handle*);
  PyObject* (*to_python)(Handle);
  int32_t cpu, int32, uint8;  // Its codes for a device type and two dtypes.

  size_t handle_offset;  // In a Python tensor.
  size_t keys_offset;    // Of the dispatch keys, in a TensorImpl.
  Object tensor_type, parameter_type, requires_grad;
  std::vector<std::pair<Object, int32_t>> dtypes;  // Those that a result may have, with their codes.

  int32_t dtype_code(PyObject* given) const {
    for (const auto& [known, code] : dtypes) {
      if (known.get() == given) return code;
    }
    raise(PyExc_TypeError, "no result has this dtype");
  }

  // It is borrowed from the object. Null for anything else, subclasses included.
  Handle handle_of(PyObject* object) const {
    PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    const bool plain = type == tensor_type.get() || type == parameter_type.get();
    return plain ? reinterpret_cast<char*>(object) + handle_offset : nullptr;
  }

  // These tell apart every layout, backend and lazy view.
  uint64_t dispatch_keys(Handle tensor) const {
    uint64_t keys;
    std::memcpy(&keys, *static_cast<char**>(tensor) + keys_offset, sizeof keys);
    return keys;
  }
};

// Null until `connect`, and never freed: Python may be gone when static objects are destroyed.
inline const Torch* torch = nullptr;

// Only for what can't fail on a dense tensor.
template <class Value>
Value ask(Torch::Getter<Value> getter, Handle tensor) {
  Value value{};
  getter(tensor, &value);
  return value;
}

inline void require_connection() {
  if (!torch) raise(PyExc_RuntimeError, "connect() has not been called");
}

}  // namespace attn_hal
