// Reads an entry of cola_kernels/cells.py. That takes microseconds, so a binding does it once and keeps the result.
#pragma once

#include "bindings/bindings.h"
#include "cells/spec.h"

namespace cola {

template <class Value>
Value field(py::handle record, const char* name) {
  return record.attr(name).cast<Value>();
}

inline CellSpec read_cell(py::handle cell) {
  CellSpec spec;
  spec.kernel = field<std::string>(cell, "kernel");
  spec.gates = field<int>(cell, "gates");
  spec.outputs = field<int>(cell, "outputs");
  spec.state = py::len(cell.attr("state"));
  spec.recurrent = field<bool>(cell, "has_recurrence");
  spec.separate_sums = field<bool>(cell, "separate_sums");
  spec.self_connections = field<bool>(cell, "self_connections");
  spec.sparse = field<bool>(cell, "sparse");
  spec.has_potential = field<bool>(cell, "has_potential");
  for (py::handle plane : cell.attr("traced")) spec.traced.push_back(plane.cast<int>());
  for (py::handle constant : cell.attr("constants")) {
    spec.constants.push_back({field<double>(constant, "low"), field<double>(constant, "high"),
                              field<double>(constant, "lr_ratio"), field<bool>(constant, "logit")});
  }
  for (const auto [name, value] : py::dict(cell.attr("options")())) {
    spec.options[name.cast<std::string>()] = value.cast<double>();
  }
  const py::tuple rate_target = cell.attr("rate_target");
  spec.rate_penalty = rate_target[0].cast<double>();
  spec.target_rate = rate_target[1].cast<double>();
  return spec;
}

}  // namespace cola
