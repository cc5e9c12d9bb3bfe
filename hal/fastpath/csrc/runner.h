// A kernel that allocates its results and launches CUDA functions, or calls a C function on the CPU.
// hal/fastpath/runner.py says what it is made from.
#pragma once

#include <algorithm>
#include <memory>

#include "torch.h"

namespace attn_hal {

class Runner {
 public:
  explicit Runner(const std::vector<Object>& arguments) : in_python_(arguments.at(0)) {
    require_connection();
    const std::vector<Object> device = arguments.at(1).items();
    device_index_ = device.at(0), current_device_ = device.at(1), current_stream_ = device.at(2);
    launch_kernel_ = reinterpret_cast<LaunchKernel>(device.at(3).integer());
    for (const Object& operand : arguments.at(2).items()) operands_.push_back(parse_operand(operand));
    if (operands_.empty() || operands_.size() > kMaxOperands) raise(PyExc_ValueError, "no operands, or too many");
    for (const Object& result : arguments.at(3).items()) {
      results_.push_back(result.integer());
      if (results_.back() >= operands_.size()) raise(PyExc_ValueError, "a result is no operand");
    }
    for (const Object& launch : arguments.at(4).items()) launches_.push_back(parse_launch(launch));
  }

  Object run(PyObject* request) const {
    if (!current_device_.is_none() && current_device_().integer() != device_index_.integer())
      return in_python_(request);
    // On the CPU, the number of threads stands in for the stream.
    const Object where = on_host() ? current_stream_() : current_stream_(device_index_.get());
    void* const stream = reinterpret_cast<void*>(where.integer());
    Tensors tensors;
    // These kernels write only their results, so after a failure Python can start again, and word the error.
    if (!borrow_fields(request, tensors) || !allocate_and_launch(tensors, stream)) return in_python_(request);
    Object results = Object::steal(PyTuple_New(results_.size()));
    for (size_t i = 0; i < results_.size(); ++i) {
      const Handle tensor = tensors.handles[results_[i]];
      Object result = tensor ? Object::steal(torch->to_python(tensor)) : Object::share(Py_None);
      PyTuple_SetItem(results.get(), i, result.release());
    }
    return results;
  }

 private:
  static constexpr size_t kMaxOperands = 64, kMaxParameterBytes = 4096;

  // A request's field, a new tensor, or neither: a null pointer.
  struct Operand {
    int64_t field = -1;
    int32_t dtype = -1;
    std::vector<int64_t> sizes, strides;
  };

  struct Tensors {
    ~Tensors() {
      for (uint64_t left = owned; left; left &= left - 1) torch->delete_handle(handles[__builtin_ctzll(left)]);
    }

    Handle handles[kMaxOperands] = {}, any_field = nullptr;
    uint64_t owned = 0;
  };

  // From cuda.h: CUlaunchConfig, cuLaunchKernelEx, and the tags of its last argument.
  struct Config {
    unsigned grid[3], block[3], shared_memory;
    void *stream, *attributes;
    unsigned attribute_count;
  };
  using LaunchKernel = int (*)(const Config*, void* function, void** parameters, void** extra);
  static constexpr uintptr_t kBufferPointer = 1, kBufferSize = 2;

  // LAUNCH_HEADER in runner.py.
  struct Header {
    Config config;
    void* function;
    uint32_t interior_at, interior_offset;
  };

  struct Launch {
    Header header;
    std::vector<char> parameters;
  };

  bool on_host() const { return !launch_kernel_; }

  static Operand parse_operand(const Object& given) {
    Operand operand;
    if (PyLong_Check(given.get())) {
      operand.field = given.integer();
    } else if (!given.is_none()) {
      const std::vector<Object> shape_and_dtype = given.items();
      operand.sizes = shape_and_dtype.at(0).integers();
      operand.dtype = torch->dtype_code(shape_and_dtype.at(1).get());
      operand.strides.assign(operand.sizes.size(), 1);
      for (size_t axis = operand.sizes.size(); axis-- > 1;) {
        operand.strides[axis - 1] = operand.strides[axis] * std::max<int64_t>(operand.sizes[axis], 1);
      }
    }
    return operand;
  }

  Launch parse_launch(const Object& given) const {
    const std::string_view bytes = given.bytes();
    if (bytes.size() < sizeof(Header) + (operands_.size() + on_host()) * sizeof(void*) ||
        bytes.size() > sizeof(Header) + kMaxParameterBytes) {
      raise(PyExc_ValueError, "not a launch on these operands");
    }
    Launch launch{{}, {bytes.begin() + sizeof(Header), bytes.end()}};
    std::memcpy(&launch.header, bytes.data(), sizeof(Header));
    if (launch.header.interior_at + sizeof(void*) > launch.parameters.size()) {
      raise(PyExc_ValueError, "a pointer lies outside the parameters");
    }
    return launch;
  }

  bool borrow_fields(PyObject* request, Tensors& tensors) const {
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (operands_[i].field < 0) continue;
      PyObject* const field = PyTuple_GetItem(request, operands_[i].field);
      if (!field) throw PythonError{};
      if (field == Py_None) continue;
      if (!(tensors.handles[i] = torch->handle_of(field))) return false;
      if (!tensors.any_field) tensors.any_field = tensors.handles[i];
    }
    return tensors.any_field;
  }

  bool allocate_and_launch(Tensors& tensors, void* stream) const {
    // A launch waits while the device's queue is full, and other threads should not.
    const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(PyEval_SaveThread(),
                                                                                   PyEval_RestoreThread);
    void* addresses[kMaxOperands] = {};
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Operand& operand = operands_[i];
      if (operand.dtype >= 0) {
        if (torch->empty(operand.sizes.size(), operand.sizes.data(), operand.strides.data(), operand.dtype,
                         ask(torch->device_type, tensors.any_field), ask(torch->device_index, tensors.any_field),
                         &tensors.handles[i])) {
          return false;
        }
        tensors.owned |= uint64_t{1} << i;
      }
      if (tensors.handles[i] && torch->data_ptr(tensors.handles[i], addresses + i)) return false;
    }
    for (const Launch& launch : launches_) {
      if (!start(launch, addresses, stream)) return false;
    }
    return true;
  }

  bool start(const Launch& launch, void* const* addresses, void* stream) const {
    alignas(16) char parameters[kMaxParameterBytes];
    size_t size = launch.parameters.size();
    Header header = launch.header;
    header.config.stream = stream;
    std::memcpy(parameters, launch.parameters.data(), size);
    std::memcpy(parameters, addresses, operands_.size() * sizeof(void*));
    if (on_host()) {
      std::memcpy(parameters + operands_.size() * sizeof(void*), &stream, sizeof stream);
      return !reinterpret_cast<int64_t (*)(const void*)>(header.function)(parameters);
    }
    if (header.interior_at) {
      const uintptr_t interior = reinterpret_cast<uintptr_t>(addresses[operands_.size() - 1]) + header.interior_offset;
      std::memcpy(parameters + header.interior_at, &interior, sizeof interior);
    }
    void* extra[] = {reinterpret_cast<void*>(kBufferPointer), parameters, reinterpret_cast<void*>(kBufferSize), &size,
                     nullptr};
    return !launch_kernel_(&header.config, header.function, nullptr, extra);
  }

  Object in_python_, device_index_, current_device_, current_stream_;
  LaunchKernel launch_kernel_;
  std::vector<Operand> operands_;
  std::vector<size_t> results_;
  std::vector<Launch> launches_;
};

}  // namespace attn_hal
