// Reads the named tuples of cola_kernels/job.py into a Job.
#include "bindings/reading.h"

namespace cola {
namespace {

Design read_design(const Fields& f) {
  const Cell cell = f.is(0, "tanh") ? Cell::tanh : f.is(0, "rlif") ? Cell::rlif : Cell::radlif;
  const Design d{cell,
                 f[1].cast<Index>(),
                 f[2].cast<Index>(),
                 f[3].cast<Index>(),
                 f[4].cast<Index>(),
                 f[5].cast<bool>(),
                 !f.is(6, "mse"),
                 !f.is(7, "sgd")};
  for (Index size : {d.D, d.H, d.K, d.L}) require(size >= 1 && size < 1 << 30, "a size");
  return d;
}

Model read_model(const Fields& f, const Design& d, Type type, void** weights) {
  const auto data = [&](py::handle tensor, const char* name, std::initializer_list<Index> shape) {
    require(!tensor.is_none(), name);
    return dense(tensor, name, type, 1, shape).data;
  };
  const Fields given(f[0], d.L + 1);
  for (Index i = 0; i <= d.L; ++i) weights[i] = data(given[i], "a weight", {d.weight_rows(i), d.weight_columns(i)});
  return {weights, data(f[1], "stats", {d.L, kStatRows, d.H}), data(f[2], "norms", {kNormPre + d.L}),
          d.spiking() ? data(f[3], "neurons", {d.L, kNeuronRows, d.H}) : nullptr, read_settings(f[4])};
}

Batch read_batch(const Fields& f, const Design& d, Type type, Index M) {
  const Array inputs = view(f[0]);
  const int time_axis = inputs.rank - (d.tokens ? 2 : 3);
  require(time_axis >= 0, "inputs");
  const Index T = inputs.shape[time_axis], B = inputs.shape[time_axis + 1];
  require(T >= 1 && B >= 1 && B < 1 << 30, "inputs");
  const bool per_sequence = f[7].cast<bool>();
  const auto targets = [&](std::initializer_list<Index> shape) { return per_model(f[4], "targets", M, shape); };
  const Batch batch{d.tokens ? per_model(f[0], "inputs", M, {T, B}) : per_model(f[0], "inputs", M, {T, B, d.D}),
                    per_model(f[1], "state", M, {d.L, d.state_rows(), B, d.H}),
                    per_model(f[2], "lengths", M, {B}),
                    per_model(f[3], "resets", M, {T, B}),
                    d.classes ? (per_sequence ? targets({B}) : targets({T, B}))
                              : (per_sequence ? targets({B, d.K}) : targets({T, B, d.K})),
                    per_model(f[5], "step_weights", M, {T, B}),
                    per_model(f[6], "lr", M, {T}),
                    per_sequence,
                    T,
                    B};
  require(!batch.state || batch.state.type == type, "state");
  return batch;
}

Results read_results(const Fields& f, const Design& d, Type type, Index M, const Batch& batch) {
  const Index T = batch.T, B = batch.B;
  const Results r{dense(f[0], "the new state", type, M, {d.L, d.state_rows(), B, d.H}),
                  dense(f[1], "outputs", type, M, {T, B, d.K}),
                  dense(f[2], "loss", type, M, {}),
                  dense(f[3], "input_grad", type, M, {T, B, d.D}),
                  dense(f[4], "hidden", type, M, {d.L, T, B, d.H}),
                  dense(f[5], "potentials", type, M, {d.L, T, B, d.H})};
  require(r.state && bool(r.loss) == bool(batch.targets) && (!r.input_grad || (r.loss && !d.tokens)) &&
              (!r.potentials || (r.hidden && d.spiking())),
          "the choice of results");
  return r;
}

py::list run(py::handle design, const py::list& models, py::handle batch, py::handle results, int threads) {
  const Design d = read_design(Fields(design, 8));
  const Index M = models.size();
  require(M >= 1, "the list of models");
  const Fields first(models[0], 5);
  const Type type = view(first[1]).type;
  require((type == Type::f32 || type == Type::f64) && Index(py::len(first[0])) == d.L + 1, "the model");

  Job job{d, type, {}, read_batch(Fields(batch, 8), d, type, M), {}};
  job.results = read_results(Fields(results, 6), d, type, M, job.batch);
  std::vector<void*> weights(M * (d.L + 1));
  for (Index m = 0; m < M; ++m)
    job.models.push_back(read_model(Fields(models[m], 5), d, type, &weights[m * (d.L + 1)]));

  const Runtime allowed = runtime(threads);
  Watch watch(allowed);
  std::vector<Fault> faults(M, kOk);
  {
    const py::gil_scoped_release unlocked;
    with_isa([&](auto isa) { run_online<isa()>(job, allowed, watch, faults.data()); });
  }
  if (watch.stopped()) throw py::error_already_set();
  py::list codes(M);
  for (Index m = 0; m < M; ++m) codes[m] = int(faults[m]);
  return codes;
}

}  // namespace

void bind_online(py::module_& module) { module.def("run_online", run); }

}  // namespace cola
