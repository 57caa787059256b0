// Reads named tuples and tensors. The layers have already given users their error messages; the checks here are what
// keeps a direct call of an operator inside its buffers.
#pragma once

#include <initializer_list>
#include <string>

#include "bindings/bindings.h"
#include "online/job.h"

namespace cola {

using Shape = std::initializer_list<Index>;

// A record's field by name. The name becomes a Python string only once, which makes this as quick as an index.
#define COLA_FIELD(record, name)                                         \
  py::getattr(record, [] {                                               \
    static const py::handle interned = PyUnicode_InternFromString(name); \
    return interned;                                                     \
  }())

// The items of a tuple or a list of known length.
class Fields {
 public:
  Fields(py::handle sequence, Index count) : sequence_(sequence.ptr()) {
    if (!(PyTuple_Check(sequence_) || PyList_Check(sequence_)) || PySequence_Fast_GET_SIZE(sequence_) != count) {
      throw py::type_error("expected a tuple or a list of " + std::to_string(count) + " items");
    }
  }

  py::handle operator[](Index i) const { return PySequence_Fast_GET_ITEM(sequence_, i); }
  bool is(Index i, const char* text) const {
    return PyUnicode_Check((*this)[i].ptr()) && PyUnicode_CompareWithASCIIString((*this)[i].ptr(), text) == 0;
  }

 private:
  PyObject* sequence_;
};

inline void require(bool condition, const char* name) {
  if (!condition)
    throw py::value_error(std::string(name) + " does not fit the layer: wrong value, shape, type or layout");
}

// The view with an axis of M models in front, which it may already have.
inline Array per_model(py::handle tensor, const char* name, Index M, Shape shape) {
  Array array = view(tensor);
  if (!array) return array;
  if (array.rank == int(shape.size())) array = array.repeated(M);
  require(array.rank == int(shape.size()) + 1 && array.shape[0] == M &&
              std::equal(shape.begin(), shape.end(), array.shape + 1),
          name);
  return array;
}

// Whether the array is contiguous and of this type.
inline bool is_dense(const Array& array, Type type) {
  if (array.type != type) return false;
  if (std::count(array.shape, array.shape + array.rank, 0)) return true;
  Index bytes = item_size(type);
  for (int axis = array.rank - 1; axis >= 0; --axis) {
    if (array.shape[axis] != 1 && array.stride[axis] != bytes) return false;
    bytes *= array.shape[axis];
  }
  return true;
}

// As per_model, for a contiguous tensor of this type.
inline Array dense(py::handle tensor, const char* name, Type type, Index M, Shape shape) {
  const Array array = per_model(tensor, name, M, shape);
  require(!array || is_dense(array, type), name);
  return array;
}

// One contiguous tensor, or None.
inline Array optional(py::handle tensor, const char* name, Type type, Shape shape) {
  return dense(tensor, name, type, 1, shape)[0];
}

inline Array needed(py::handle tensor, const char* name, Type type, Shape shape) {
  require(!tensor.is_none(), name);
  return optional(tensor, name, type, shape);
}

inline Type real_type(const Array& array, const char* name) {
  require(array && (array.type == Type::f32 || array.type == Type::f64), name);
  return array.type;
}

inline Settings read_settings(py::handle given) {
  Settings settings;
  settings.lr = COLA_FIELD(given, "lr").cast<double>();
  settings.weight_decay = COLA_FIELD(given, "weight_decay").cast<double>();
  settings.readout_lr_ratio = COLA_FIELD(given, "readout_lr_ratio").cast<double>();
  settings.readout_decay = COLA_FIELD(given, "readout_decay").cast<double>();
  settings.rho_alpha = COLA_FIELD(given, "rho_alpha").cast<double>();
  settings.rho_mu = COLA_FIELD(given, "rho_mu").cast<double>();
  settings.alpha_max = COLA_FIELD(given, "alpha_max").cast<double>();
  settings.mu_max = COLA_FIELD(given, "mu_max").cast<double>();
  return settings;
}

}  // namespace cola
