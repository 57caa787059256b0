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

// A job without its batch and results. The models point into `weights`.
Job read_models(py::handle design, const py::list& models, std::vector<void*>& weights) {
  const Design d = read_design(Fields(design, 8));
  const Index M = models.size();
  require(M >= 1, "the list of models");
  const Fields first(models[0], 5);
  Job job{d, view(first[1]).type, {}, {}, {}};
  require((job.type == Type::f32 || job.type == Type::f64) && Index(py::len(first[0])) == d.L + 1, "the model");
  weights.resize(M * (d.L + 1));
  for (Index m = 0; m < M; ++m) {
    job.models.push_back(read_model(Fields(models[m], 5), d, job.type, &weights[m * (d.L + 1)]));
  }
  return job;
}

void launch(const Job& job, int threads, Fault* faults) {
  run_watched(threads,
              [&](auto isa, const Runtime& allowed, Watch& watch) { run_online<isa()>(job, allowed, watch, faults); });
}

py::list run(py::handle design, const py::list& models, py::handle batch, py::handle results, int threads) {
  std::vector<void*> weights;
  Job job = read_models(design, models, weights);
  const Index M = models.size();
  job.batch = read_batch(Fields(batch, 8), job.design, job.type, M);
  job.results = read_results(Fields(results, 6), job.design, job.type, M, job.batch);
  std::vector<Fault> faults(M, kOk);
  launch(job, threads, faults.data());
  py::list codes(M);
  for (Index m = 0; m < M; ++m) codes[m] = int(faults[m]);
  return codes;
}

// Beyond this, a call's fixed cost no longer matters.
constexpr Index kMostShortSteps = 256;

// False unless the arguments are just what the layer's own checks would accept and pass on as they are.
bool read_short(Job& job, py::handle inputs, py::handle targets, py::handle state, bool batch_first) {
  const Design& d = job.design;
  const auto sequence = [&](py::handle tensor, Array& array, bool ids, Index features) {
    if (!is_plain(tensor)) return false;
    const Array given = view(tensor);
    if (given.rank != 3 - ids ||
        (ids ? given.type == Type::f32 || given.type == Type::f64 : given.shape[2] != features))
      return false;

    array = given;
    if (batch_first) std::swap(array.shape[0], array.shape[1]), std::swap(array.stride[0], array.stride[1]);
    array = array.repeated(1);
    return true;
  };
  Batch& batch = job.batch;
  if (d.L > 1 || !sequence(inputs, batch.inputs, d.tokens, d.D)) return false;
  const Index T = batch.T = batch.inputs.shape[1], B = batch.B = batch.inputs.shape[2];
  if (T < 1 || T > kMostShortSteps || B < 1 || B >= 1 << 30) return false;
  if (!targets.is_none() &&
      !(sequence(targets, batch.targets, d.classes, d.K) && batch.targets.shape[1] == T && batch.targets.shape[2] == B))
    return false;
  if (state.is_none()) return true;
  if (!is_plain(state) || view(state).rank != 4) return false;
  batch.state = per_model(state, "state", 1, {1, d.state_rows(), B, d.H});
  return batch.state.type == job.type;
}

// The outputs, the loss and the state; or None, with nothing changed, where the general path has to take over.
py::object run_short(py::handle design, const py::list& models, py::handle inputs, py::handle targets, py::handle state,
                     bool batch_first, int threads) {
  std::vector<void*> weights;
  Job job;
  try {
    job = read_models(design, models, weights);
    if (models.size() != 1 || !read_short(job, inputs, targets, state, batch_first)) return py::none();
  } catch (const std::exception&) {
    return py::none();
  }
  const Design& d = job.design;
  const auto result = [&](Array& array, std::initializer_list<Index> shape, bool swap_first_axes = false) {
    array = {true, nullptr, job.type, int(shape.size())};
    std::copy(shape.begin(), shape.end(), array.shape);
    const py::object tensor = new_tensor(array, swap_first_axes);
    array = array.repeated(1);
    return tensor;
  };
  const py::tuple tensors = py::make_tuple(result(job.results.outputs, {job.batch.T, job.batch.B, d.K}, batch_first),
                                           job.batch.targets ? result(job.results.loss, {}) : py::none(),
                                           result(job.results.state, {1, d.state_rows(), job.batch.B, d.H}));
  Fault fault = kOk;
  launch(job, threads, &fault);
  return fault == kOk ? py::object(tensors) : py::none();
}

}  // namespace

void bind_online(py::module_& module) {
  module.def("run_online", run);
  module.def("run_online_short", run_short);
}

}  // namespace cola
