// The forecaster's two calls. `buffer` is the NumPy array of bytes that holds a State.
#include <pybind11/numpy.h>

#include <memory>

#include "bindings/reading.h"
#include "forecast/state.h"

namespace cola::forecast {
namespace {

using Doubles = py::array_t<double, py::array::c_style | py::array::forcecast>;
using Bytes = py::array_t<std::uint8_t, py::array::c_style>;

struct alignas(64) CacheLine {
  char bytes[64];
};

State read_state(py::handle buffer, py::handle size_fields) {
  const Fields fields(size_fields, 4);
  const auto at = [&](Index i, Index least) {
    const Index size = fields[i].cast<Index>();
    require(size >= least && size <= 1 << 14, "the forecaster's sizes");
    return size;
  };
  const Sizes sizes{at(0, 1), at(1, 1), at(2, 0), at(3, 1)};
  require(sizes.outputs <= sizes.channels && Bytes::check_(buffer), "the forecaster's state");
  auto bytes = py::reinterpret_borrow<Bytes>(buffer);
  const bool aligned = reinterpret_cast<std::uintptr_t>(bytes.data()) % alignof(double) == 0;
  require(aligned && bytes.size() == State(nullptr, sizes).bytes, "the forecaster's state");
  return State(reinterpret_cast<char*>(bytes.mutable_data()), sizes);
}

// Gives the call its forecasts and scratch, and calls kernel(isa, call).
template <class Kernel>
Doubles run(const State& state, Index seen, Index steps, bool predicts, Kernel kernel) {
  require(seen >= 0 && seen < Index(1) << 60 && steps >= 0 && steps <= 1 << 24, "the number of steps");
  Doubles forecasts({steps, state.sizes.outputs});
  Call call{state, seen, steps, forecasts.mutable_data(), nullptr};
  const std::unique_ptr<CacheLine[]> scratch(new CacheLine[call.scratch_bytes(predicts) / sizeof(CacheLine)]);
  call.scratch = scratch[0].bytes;
  {
    const py::gil_scoped_release unlocked;
    with_isa([&](auto isa) { kernel(isa, call); });
  }
  return forecasts;
}

Doubles run_update(py::handle buffer, py::handle sizes, Index seen, Doubles samples, double net_rate) {
  const State state = read_state(buffer, sizes);
  require(samples.ndim() == 2 && samples.shape(1) == state.sizes.channels, "samples");
  return run(state, seen, samples.shape(0), false,
             [&](auto isa, const Call& call) { update<isa()>(call, samples.data(), net_rate); });
}

Doubles run_predict(py::handle buffer, py::handle sizes, Index seen, Index steps, py::handle outside,
                    py::handle growth) {
  const State state = read_state(buffer, sizes);
  const Array future = optional(outside, "outside", Type::f64, {steps, state.sizes.outside()});
  const Array far = optional(growth, "growth", Type::f64, {state.sizes.outputs, kLevelModels, steps});
  require(far || steps <= kRehearsed, "growth");
  return run(state, seen, steps, true,
             [&](auto isa, const Call& call) { predict<isa()>(call, future.at<double>(), far.at<double>()); });
}

}  // namespace
}  // namespace cola::forecast

void cola::bind_forecast(py::module_& module) {
  using namespace forecast;
  module.def("forecast_update", run_update);
  module.def("forecast_predict", run_predict);
}
