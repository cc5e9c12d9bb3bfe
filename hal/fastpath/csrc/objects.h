// CPython's stable interface, so that one build serves every Python from 3.10.
#pragma once

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <new>
#include <string_view>
#include <utility>
#include <vector>

namespace attn_hal {

// Thrown with a Python exception already set.
struct PythonError {};

// Owns one reference.
class Object {
 public:
  Object() = default;
  Object(const Object& other) : object_(other.object_) { Py_XINCREF(object_); }
  Object(Object&& other) noexcept : object_(other.release()) {}
  ~Object() { Py_XDECREF(object_); }

  Object& operator=(Object other) {
    std::swap(object_, other.object_);
    return *this;
  }

  // Takes what a Python function returned, which is null if it raised.
  static Object steal(PyObject* object) {
    if (!object) throw PythonError{};
    Object owner;
    owner.object_ = object;
    return owner;
  }

  static Object share(PyObject* object) {
    Py_XINCREF(object);
    return steal(object);
  }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  bool is_none() const { return object_ == Py_None; }
  Object attribute(const char* name) const { return steal(PyObject_GetAttrString(object_, name)); }

  int64_t integer() const {
    const int64_t value = PyLong_AsLongLong(object_);
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    return value;
  }

  template <class... Objects>
  Object operator()(Objects*... arguments) const {
    return steal(PyObject_CallFunctionObjArgs(object_, arguments..., nullptr));
  }

  std::vector<Object> items() const {
    const Object tuple = steal(PySequence_Tuple(object_));
    std::vector<Object> items;
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple.get()); ++i) items.push_back(share(PyTuple_GetItem(tuple.get(), i)));
    return items;
  }

  std::vector<int64_t> integers() const {
    std::vector<int64_t> values;
    for (const Object& item : items()) values.push_back(item.integer());
    return values;
  }

  std::string_view bytes() const {
    char* data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(object_, &data, &size)) throw PythonError{};
    return {data, static_cast<size_t>(size)};
  }

 private:
  PyObject* object_ = nullptr;
};

[[noreturn]] inline void raise(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw PythonError{};
}

// Runs the body of a function that Python calls.
template <class Body>
PyObject* guarded(const Body& body) {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception& error) {
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

// A Python type whose instances each hold a `Value`, which is made from the tuple of the constructor's arguments.
template <class Value>
struct Boxed {
  PyObject_HEAD
  Value* value;

  static inline PyTypeObject* type = nullptr;

  static Value& of(PyObject* self) { return *reinterpret_cast<Boxed*>(self)->value; }

  static void add_to(PyObject* module, const char* name, PyMethodDef* methods, ternaryfunc call = nullptr) {
    PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                           {Py_tp_methods, methods},
                           {call ? Py_tp_call : 0, reinterpret_cast<void*>(call)},
                           {0, nullptr}};
    PyType_Spec spec{name, sizeof(Boxed), 0, Py_TPFLAGS_DEFAULT, slots};
    type = reinterpret_cast<PyTypeObject*>(Object::steal(PyType_FromSpec(&spec)).release());
    if (PyModule_AddType(module, type)) throw PythonError{};
  }

 private:
  static PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject*) {
    return guarded([&] {
      Object self = Object::steal(PyType_GenericAlloc(type, 0));
      reinterpret_cast<Boxed*>(self.get())->value = new Value(Object::share(arguments).items());
      return self;
    });
  }

  static void destroy(PyObject* self) {
    delete reinterpret_cast<Boxed*>(self)->value;
    PyObject_Free(self);
    Py_DECREF(type);
  }
};

}  // namespace attn_hal
