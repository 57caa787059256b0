// What the files of the Python module share.
#pragma once

#include <pybind11/pybind11.h>

#include "common/array.h"
#include "common/isa.h"
#include "common/team.h"

namespace cola {

namespace py = pybind11;

// A view of a CPU tensor or a NumPy array, or an absent Array for None. Valid while the caller keeps it alive.
Array view(py::handle tensor);

// Whether this is exactly a torch.Tensor, and its memory holds its values as they are.
bool is_plain(py::handle object);

// An uninitialised tensor with the array's shape and floating-point type. The array becomes its contiguous view.
py::object new_tensor(Array& array, bool swap_first_axes = false);

// `threads` is torch.get_num_threads(). After a kernel was interrupted, throw py::error_already_set().
Runtime runtime(int threads);

// Calls kernel(isa, runtime, watch) without the GIL, and raises if Ctrl-C stopped it.
template <class Kernel>
void run_watched(int threads, Kernel kernel) {
  const Runtime allowed = runtime(threads);
  Watch watch(allowed);
  {
    const py::gil_scoped_release unlocked;
    with_isa([&](auto isa) { kernel(isa, allowed, watch); });
  }
  if (watch.stopped()) throw py::error_already_set();
}

void bind_runtime(py::module_& module);
void bind_conv(py::module_& module);
void bind_forecast(py::module_& module);
void bind_online(py::module_& module);
void bind_scan(py::module_& module);
void bind_pooled(py::module_& module);
void bind_slp(py::module_& module);

}  // namespace cola
