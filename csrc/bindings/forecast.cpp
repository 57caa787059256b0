// cola_learn.Forecaster's passes before and after the net. `state` is a contiguous float64 tensor.
#include <pybind11/numpy.h>

#include <vector>

#include "bindings/reading.h"
#include "forecast/job.h"

namespace cola {
namespace {

using namespace forecast;
using Doubles = py::array_t<double, py::array::c_style | py::array::forcecast>;

constexpr Index kDraftFields = sizeof(Draft) / sizeof(double);

forecast::Job make_job(py::handle state, Index lags, Doubles& drafts, bool learn) {
  require(lags >= 0 && lags < 1 << 20 && !state.is_none(), "the forecaster's state");
  require(drafts.ndim() == 3 && drafts.shape(2) == kDraftFields, "drafts");
  const Layout layout{lags};
  const Array rows = dense(state, "the forecaster's state", Type::f64, 1, {view(state).shape[0], layout.size()})[0];
  require(rows.shape[0] >= drafts.shape(1), "the forecaster's state");
  Draft* first = reinterpret_cast<Draft*>(drafts.mutable_data());
  return {layout, drafts.shape(0), rows.shape[0], drafts.shape(1), learn, rows.at<double>(), first};
}

// Returns the net's inputs [T, 1, D] and targets [T, 1, K], its rates [T], and the drafts for `blend`.
py::tuple run_encode(py::handle state, Index lags, Doubles samples, Index forecast, bool learn) {
  const Index steps = samples.shape(0), one = 1;
  Doubles drafts({steps, forecast, kDraftFields});
  const auto job = make_job(state, lags, drafts, learn);
  if (samples.ndim() != 2 || samples.shape(1) != job.channels)
    throw py::value_error("expected one column of samples for each channel");
  py::array_t<float> inputs({steps, one, job.channels * kFeatures}), targets({steps, one, forecast}), rates(steps);
  const Encoded out{inputs.mutable_data(), targets.mutable_data(), rates.mutable_data()};
  std::vector<double> scratch(job.layout.scratch());
  {
    py::gil_scoped_release released;
    with_isa([&](auto isa) { encode<isa()>(job, samples.data(), out, scratch.data()); });
  }
  return py::make_tuple(inputs, targets, rates, drafts);
}

Doubles run_blend(py::handle state, Index lags, Doubles drafts, py::handle outputs) {
  const auto job = make_job(state, lags, drafts, true);
  const Array net = dense(outputs, "outputs", Type::f32, 1, {job.steps, 1, job.forecast});
  require(bool(net), "outputs");
  Doubles forecasts({job.steps, job.forecast});
  with_isa([&](auto isa) { blend<isa()>(job, net.at<float>(), forecasts.mutable_data()); });
  return forecasts;
}

}  // namespace

void bind_forecast(py::module_& module) {
  module.attr("forecast_features") = kFeatures;
  module.def("forecast_state_size", [](Index lags) { return Layout{lags}.size(); });
  module.def("forecast_encode", run_encode);
  module.def("forecast_blend", run_blend);
}

}  // namespace cola
