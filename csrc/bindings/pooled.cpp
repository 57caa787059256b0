// The fixed net of resonators with pooled units.
#include "bindings/reading.h"
#include "pooled/job.h"

namespace cola::pooled {
namespace {

float* floats(py::handle array, const char* name, Shape shape) {
  return needed(array, name, Type::f32, shape).at<float>();
}

template <class Integer>
bool all_below(const Integer* values, Index count, Index end) {
  return std::all_of(values, values + count, [&](Integer value) { return value >= 0 && value < end; });
}

void run_pooled(py::handle net, py::handle inputs, py::handle lengths, py::handle state, py::handle pools,
                int threads) {
  const Fields fields(net, 6);
  const Array given = view(inputs), constants = view(fields[2]);
  const Index B = given.shape[0], T = given.shape[1] - (kTaps - 1), D = given.shape[2];
  const Index banks = constants.shape[0], R = constants.shape[1], U = view(fields[5]).shape[1];
  require(B > 0 && T >= 0 && T < 1 << 30, "inputs");
  require(R % kMixtures == 0, "constants");

  pooled::Job job;
  job.rows = B;
  job.steps = T;
  job.channels = D;
  job.banks = banks;
  job.resonators = R;
  job.units = U;
  job.mixtures = floats(fields[0], "mixtures", {banks, kMixtures, D});
  job.filters = floats(fields[1], "filters", {banks, kTaps});
  job.constants = floats(fields[2], "constants", {banks, R, 2});
  job.sources = needed(fields[3], "sources", Type::i32, {banks, U, kSources}).at<std::int32_t>();
  job.weights = floats(fields[4], "weights", {banks, U, kSources});
  job.thresholds = floats(fields[5], "thresholds", {banks, U});
  job.inputs = floats(inputs, "inputs", {B, kTaps - 1 + T, D});
  job.lengths = needed(lengths, "lengths", Type::i64, {B}).at<std::int64_t>();
  job.state = floats(state, "state", {B, banks, 2 * R});
  job.pools = floats(pools, "pools", {B, banks, kPools, U});
  require(all_below(job.sources, banks * U * kSources, 2 * R), "sources");
  require(all_below(job.lengths, B, T + 1), "lengths");
  run_watched(threads, [&](auto isa, const Runtime& runtime, Watch& watch) { run<isa()>(job, runtime, watch); });
}

}  // namespace
}  // namespace cola::pooled

void cola::bind_pooled(py::module_& module) { module.def("run_pooled", pooled::run_pooled); }
