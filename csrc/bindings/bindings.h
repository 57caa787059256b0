// What the files of the Python module share.
#pragma once

#include <pybind11/pybind11.h>

#include "common/array.h"
#include "common/isa.h"
#include "common/team.h"

namespace cola {

namespace py = pybind11;

// A view of a CPU torch tensor, or an absent Array for None. Valid while the caller keeps the tensor alive.
Array view(py::handle tensor);

// `threads` is torch.get_num_threads(). After a kernel was interrupted, throw py::error_already_set().
Runtime runtime(int threads);

void bind_forecast(py::module_& module);
void bind_runtime(py::module_& module);
void bind_online(py::module_& module);
void bind_rnn(py::module_& module);

}  // namespace cola
