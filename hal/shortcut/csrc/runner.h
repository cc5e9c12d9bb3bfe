// A kernel that follows a recipe where it has one, and otherwise calls the Python kernel that the recipe stands for.
#pragma once

#include <optional>

#include "steps.h"

namespace attn_hal {

class Recipe {
 public:
  explicit Recipe(const Object& recipe) : source_(recipe), fields_(recipe.attribute("fields").integers()) {
    for (const Object& slot : recipe.attribute("dispatched").items()) dispatched_.push_back(Slots::parse(slot));
    for (const Object& pair : recipe.attribute("constants").items()) {
      const std::vector<Object> slot_and_tensor = pair.items();
      constants_.emplace_back(Slots::parse(slot_and_tensor.at(0)), slot_and_tensor.at(1));
    }
    for (const Object& step : recipe.attribute("steps").items()) steps_.push_back(parse_step(step));
    for (const Object& slot : recipe.attribute("results").items()) results_.push_back(Slots::parse(slot));
  }

  bool has_constants() const { return !constants_.empty(); }

  // Nothing if a step failed.
  std::optional<Object> follow(PyObject* request, void* stream) const {
    Slots slots;
    for (const int64_t field : fields_) {
      PyObject* const tensor = PyTuple_GetItem(request, field);
      if (!tensor) throw PythonError{};
      slots.borrow(field, torch->handle_of(tensor));
      if (!slots[field]) return std::nullopt;
    }
    for (const auto& [slot, tensor] : constants_) {
      slots.borrow(slot, torch->handle_of(tensor.get()));
      if (!slots[slot]) return std::nullopt;
    }
    // torch takes the GIL when a Python tensor gains its second owner or loses it, so these are owned throughout.
    for (const int64_t slot : dispatched_) slots.own(slot, ask(torch->new_handle, slots[slot]));
    if (!run_steps(slots, stream)) return std::nullopt;
    Object results = Object::steal(PyTuple_New(results_.size()));
    for (size_t i = 0; i < results_.size(); ++i) {
      const int64_t slot = results_[i];
      Object result = slot == Slots::kNone ? Object::share(Py_None) : Object::steal(torch->to_python(slots[slot]));
      PyTuple_SetItem(results.get(), i, result.release());
    }
    return results;
  }

 private:
  // A launch waits while the device's queue is full, and other threads should not.
  bool run_steps(Slots& slots, void* stream) const {
    const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(PyEval_SaveThread(),
                                                                                   PyEval_RestoreThread);
    for (const auto& step : steps_) {
      if (!step->run(slots, stream)) return false;
    }
    return true;
  }

  Object source_;  // It holds what the steps point into.
  std::vector<int64_t> fields_, dispatched_, results_;
  std::vector<std::pair<int64_t, Object>> constants_;
  std::vector<std::unique_ptr<Step>> steps_;
};

// hal/shortcut/runner.py says what the constructor takes.
class Runner {
 public:
  explicit Runner(const std::vector<Object>& arguments)
      : kernel_(arguments.at(0)),
        learn_(arguments.at(1)),
        device_index_(arguments.at(2)),
        current_device_(arguments.at(3)),
        current_stream_(arguments.at(4)),
        is_capturing_(arguments.at(5)) {
    require_connection();
  }

  // With None for the stream, it serves every stream.
  void add(const Object& recipe, const Object& stream) {
    recipes_.emplace_back(stream.is_none() ? kAnyStream : stream.integer(), std::make_unique<Recipe>(recipe));
  }

  Object run(PyObject* self, PyObject* request) const {
    if (!current_device_.is_none() && current_device_().integer() != device_index_.integer()) return in_python(request);
    const Object stream = current_stream_(device_index_.get());
    const Recipe* const recipe = recipe_for(stream.integer());
    if (!recipe && !learn_.is_none()) return learn_(self, torch->as_request(request).get(), stream.get());
    if (!recipe) return in_python(request);
    // A graph would go on using the constants after the recipe has gone. The default stream can't be captured.
    if (recipe->has_constants() && stream.integer() && is_capturing_().get() == Py_True) return in_python(request);
    std::optional<Object> results = recipe->follow(request, reinterpret_cast<void*>(stream.integer()));
    if (results) return std::move(*results);
    // No recipe writes to a cache, so Python can take the same steps, and raise the error in its own words.
    return in_python(request);
  }

 private:
  static constexpr int64_t kAnyStream = -1;

  const Recipe* recipe_for(int64_t stream) const {
    for (const auto& [its_stream, recipe] : recipes_) {
      if (its_stream == stream || its_stream == kAnyStream) return recipe.get();
    }
    return nullptr;
  }

  Object in_python(PyObject* request) const { return kernel_(torch->as_request(request).get()); }

  const Object kernel_, learn_, device_index_, current_device_, current_stream_, is_capturing_;
  std::vector<std::pair<int64_t, std::unique_ptr<Recipe>>> recipes_;
};

}  // namespace attn_hal
