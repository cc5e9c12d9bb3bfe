// The Python module.
#include "table.h"

namespace attn_hal {
namespace {

// Raised with each change to what Python passes here, so that a stale build is not used.
constexpr int kInterface = 5;

// Takes a function from a symbol's name to its address, the two offsets, two tensor types, and a tensor of each dtype.
PyObject* connect(PyObject*, PyObject* given) {
  return guarded([&] {
    const std::vector<Object> arguments = Object::share(given).items();
    const auto find = [&](auto& function, const char* name) {
      const int64_t address = arguments.at(0)(Object::steal(PyUnicode_FromString(name)).get()).integer();
      function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
    };
    auto found = std::make_unique<Torch>();
    find(found->data_ptr, "aoti_torch_get_data_ptr");
    find(found->dim, "aoti_torch_get_dim");
    find(found->storage_bytes, "aoti_torch_get_storage_size");
    find(found->storage_offset, "aoti_torch_get_storage_offset");
    find(found->sizes, "aoti_torch_get_sizes");
    find(found->strides, "aoti_torch_get_strides");
    find(found->dtype, "aoti_torch_get_dtype");
    find(found->device_type, "aoti_torch_get_device_type");
    find(found->device_index, "aoti_torch_get_device_index");
    find(found->delete_handle, "aoti_torch_delete_tensor_object");
    find(found->grad_is_enabled, "aoti_torch_grad_mode_is_enabled");
    find(found->element_size, "aoti_torch_dtype_element_size");
    find(found->empty, "aoti_torch_empty_strided");
    find(found->to_python, "_Z16THPVariable_WrapRKN2at10TensorBaseE");  // THPVariable_Wrap(const at::TensorBase&)
    const auto code = [&](const char* name) {
      int32_t (*get)();
      return find(get, name), get();
    };
    found->cpu = code("aoti_torch_device_type_cpu");
    found->int32 = code("aoti_torch_dtype_int32");
    found->uint8 = code("aoti_torch_dtype_uint8");
    found->handle_offset = arguments.at(1).integer();
    found->keys_offset = arguments.at(2).integer();
    found->tensor_type = arguments.at(3);
    found->parameter_type = arguments.at(4);
    for (const Object& sample : arguments.at(5).items()) {
      found->dtypes.emplace_back(sample.attribute("dtype"), ask(found->dtype, found->handle_of(sample.get())));
    }
    found->requires_grad = Object::steal(PyUnicode_InternFromString("requires_grad"));
    torch = found.release();
    return Object::share(Py_None);
  });
}

PyObject* serve(PyObject* self, PyObject* request) {
  return guarded([&] { return Boxed<Table>::of(self).serve(request); });
}

PyObject* layer_of(PyObject* self, PyObject* request) {
  return guarded([&] { return Boxed<Table>::of(self).layer_of(request); });
}

PyObject* remember(PyObject* self, PyObject* arguments) {
  PyObject *request, *kernel;
  if (!PyArg_UnpackTuple(arguments, "remember", 2, 2, &request, &kernel)) return nullptr;
  return guarded([&] { return Object::steal(PyBool_FromLong(Boxed<Table>::of(self).remember(request, kernel))); });
}

PyObject* run(PyObject* self, PyObject* arguments, PyObject*) {
  PyObject* request;
  if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &request)) return nullptr;
  return guarded([&] { return Boxed<Runner>::of(self).run(request); });
}

PyMethodDef functions[] = {{"connect", connect, METH_VARARGS, nullptr}, {}};
PyMethodDef table_methods[] = {{"serve", serve, METH_O, nullptr},
                               {"layer_of", layer_of, METH_O, nullptr},
                               {"remember", remember, METH_VARARGS, nullptr},
                               {}};
PyMethodDef runner_methods[] = {{}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_extension", nullptr, -1, functions};

}  // namespace
}  // namespace attn_hal

PyMODINIT_FUNC PyInit__extension() {
  using namespace attn_hal;
  return guarded([] {
    Object module = Object::steal(PyModule_Create(&definition));
    Boxed<Table>::add_to(module.get(), "attn_hal.hal.fastpath._extension.Table", table_methods);
    Boxed<Runner>::add_to(module.get(), "attn_hal.hal.fastpath._extension.Runner", runner_methods, run);
    if (PyModule_AddIntConstant(module.get(), "INTERFACE", kInterface)) throw PythonError{};
    return module;
  });
}
