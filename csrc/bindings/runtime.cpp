// The instruction set and the number of threads in use.
#include <pthread.h>

#include <algorithm>

#include "bindings/bindings.h"

namespace cola {

Isa active_isa = widest_isa();

namespace {

int forced_threads = 0;
int cores = 1;

bool interrupted() {
  py::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

}  // namespace

Runtime runtime(int threads) {
  if (forced_threads) return {forced_threads, true, interrupted};
  return {std::clamp(threads, 1, cores), false, interrupted};
}

void bind_runtime(py::module_& module) {
#ifdef _OPENMP
  cores = std::min(omp_get_num_procs(), kMaxThreads);
  module.attr("has_threads") = true;
#else
  module.attr("has_threads") = false;
#endif
  // A forked child inherits OpenMP's pool without its threads, and would wait for them for ever.
  pthread_atfork(nullptr, nullptr, [] {
    cores = 1;
    forced_threads = 0;
  });

  module.def("widest_isa", [] { return int(widest_isa()); });
  module.def("active_isa", [] { return int(active_isa); });
  module.def("usable_threads", [](int threads) { return runtime(threads).threads; });
  module.def("force", [](int isa, int threads) {
    active_isa = Isa(std::clamp(isa, 0, int(widest_isa())));
    forced_threads = std::clamp(threads, 0, kMaxThreads);
  });
}

}  // namespace cola
