// Reads the records of cola_kernels/spec/online.py into a Job.
#include <cmath>
#include <optional>

#include "bindings/claim.h"
#include "bindings/design.h"
#include "window/job.h"

namespace cola {
namespace {

// A design, with its tensors' names as Python strings.
struct KnownDesign {
  Design design;
  std::vector<py::object> names;

  explicit KnownDesign(py::handle given) : design(read_design(given)) {
    for (py::handle tensor : given.attr("tensors")) names.push_back(tensor.attr("name"));
  }
};

// What a job's models point into.
struct ModelStore {
  std::vector<void*> tensors;
  std::vector<double> layer_lr_ratios;
};

Array model_tensor(py::handle model, py::handle name) {
  PyObject* tensor = PyDict_GetItem(COLA_FIELD(model, "tensors").ptr(), name.ptr());
  require(tensor && tensor != Py_None, "a weight or buffer");
  return view(tensor);
}

// Two tensors that learning changes must not share memory, or one's update would be lost.
void require_apart(const Job& job) {
  std::vector<std::pair<const char*, Index>> spans;
  for (const Model& model : job.models) {
    for (std::size_t i = 0; i < job.design.tensors.size(); ++i) {
      const TensorSpec& spec = job.design.tensors[i];
      if (spec.learnt) spans.emplace_back(model.at<char>(i), spec.size * item_size(job.type));
    }
  }
  std::sort(spans.begin(), spans.end());
  for (std::size_t i = 1; i < spans.size(); ++i) {
    require(spans[i].first - spans[i - 1].first >= spans[i - 1].second, "a shared weight or buffer");
  }
}

// A job without its batch and results.
Job read_models(const KnownDesign& known, const py::list& models, ModelStore& store) {
  const Design& d = known.design;
  const Index M = models.size(), count = d.tensors.size();
  require(M >= 1, "the list of models");
  Job job{d, real_type(model_tensor(models[0], known.names[0]), "the model"), {}, {}, {}};
  store.tensors.resize(M * count);
  store.layer_lr_ratios.resize(M * d.L);
  for (Index m = 0; m < M; ++m) {
    const py::handle model = models[m];
    for (Index i = 0; i < count; ++i) {
      const Array tensor = model_tensor(model, known.names[i]);
      const std::vector<Index>& shape = d.tensors[i].shape;
      require(std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.rank) &&
                  is_dense(tensor, job.type),
              "a weight or buffer");
      store.tensors[m * count + i] = tensor.data;
    }
    const py::object given_ratios = COLA_FIELD(model, "layer_lr_ratios");
    const Fields ratios(given_ratios, d.L);
    for (Index l = 0; l < d.L; ++l) store.layer_lr_ratios[m * d.L + l] = ratios[l].cast<double>();
    job.models.push_back(
        {&store.tensors[m * count], &store.layer_lr_ratios[m * d.L], read_settings(COLA_FIELD(model, "settings"))});
  }
  return job;
}

Batch read_batch(py::handle given, const Design& d, Type type, Index M) {
  const py::object inputs = COLA_FIELD(given, "inputs"), targets = COLA_FIELD(given, "targets");
  const Array first = view(inputs);
  const int time_axis = first.rank - (d.tokens ? 2 : 3);
  require(time_axis >= 0, "inputs");
  Batch batch;
  const Index T = batch.T = first.shape[time_axis], B = batch.B = first.shape[time_axis + 1];
  require(T >= 1 && B >= 1 && B < 1 << 30, "inputs");
  batch.per_sequence = COLA_FIELD(given, "per_sequence").cast<bool>();
  batch.inputs = d.tokens ? per_model(inputs, "inputs", M, {T, B}) : per_model(inputs, "inputs", M, {T, B, d.D});
  batch.state =
      per_model(COLA_FIELD(given, "state"), "state", M, {d.L, d.state_planes(!targets.is_none()), B, d.width});
  batch.lengths = per_model(COLA_FIELD(given, "lengths"), "lengths", M, {B});
  batch.resets = per_model(COLA_FIELD(given, "resets"), "resets", M, {T, B});
  batch.step_weights = per_model(COLA_FIELD(given, "step_weights"), "step_weights", M, {T, B});
  batch.schedule = per_model(COLA_FIELD(given, "schedule"), "lr", M, {T});
  const auto shaped = [&](Shape shape) { return per_model(targets, "targets", M, shape); };
  if (d.loss.ids) {
    batch.targets = batch.per_sequence ? shaped({B}) : shaped({T, B});
  } else {
    batch.targets = batch.per_sequence ? shaped({B, d.output_size}) : shaped({T, B, d.output_size});
  }
  require(!batch.state || batch.state.type == type, "state");
  return batch;
}

Results read_results(py::handle given, const Design& d, Type type, Index M, const Batch& batch) {
  const Index T = batch.T, B = batch.B;
  Results r;
  r.state = dense(COLA_FIELD(given, "state"), "the new state", type, M,
                  {d.L, d.state_planes(bool(batch.targets)), B, d.width});
  r.outputs = dense(COLA_FIELD(given, "outputs"), "outputs", type, M, {T, B, d.K});
  r.loss = dense(COLA_FIELD(given, "loss"), "loss", type, M, {});
  r.input_grad = dense(COLA_FIELD(given, "input_grad"), "input_grad", type, M, {T, B, d.D});
  r.hidden = dense(COLA_FIELD(given, "hidden"), "hidden", type, M, {d.L, T, B, d.width});
  r.potentials = dense(COLA_FIELD(given, "potentials"), "potentials", type, M, {d.L, T, B, d.width});
  const auto has_potential = [](const LayerSpec& layer) { return layer.cell.has_potential; };
  require(r.state && bool(r.loss) == bool(batch.targets) && (!r.input_grad || (r.loss && !d.tokens)) &&
              !(r.hidden && r.loss) &&
              (!r.potentials || (r.hidden && std::any_of(d.layers.begin(), d.layers.end(), has_potential))),
          "the choice of results");
  return r;
}

void launch(const Job& job, int threads, Fault* faults) {
  std::vector<std::uintptr_t> models;
  for (const Model& model : job.models) models.push_back(std::uintptr_t(model.tensors[job.design.norms]));
  Claim claim(std::move(models), bool(job.batch.targets));
  claim.enter();
  const bool in_windows = job.batch.targets && job.design.rule != CreditRule::cola;
  run_watched(threads, [&](auto isa, const Runtime& allowed, Watch& watch) {
    (in_windows ? run_window<isa()> : run_online<isa()>)(job, allowed, watch, faults);
  });
}

py::list run(const KnownDesign& known, const py::list& models, py::handle batch, py::handle results, int threads) {
  ModelStore store;
  Job job = read_models(known, models, store);
  const Index M = models.size();
  job.batch = read_batch(batch, job.design, job.type, M);
  job.results = read_results(results, job.design, job.type, M, job.batch);
  if (job.batch.targets) require_apart(job);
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
    array = view(tensor);
    const bool is_real = array.type == Type::f32 || array.type == Type::f64;
    if (ids ? array.rank != 2 || is_real : array.rank != 3 || array.shape[2] != features) return false;
    if (batch_first) {
      std::swap(array.shape[0], array.shape[1]);
      std::swap(array.stride[0], array.stride[1]);
    }
    array = array.repeated(1);
    return true;
  };
  Batch& batch = job.batch;
  if (!sequence(inputs, batch.inputs, d.tokens, d.D)) return false;
  const Index T = batch.T = batch.inputs.shape[1], B = batch.B = batch.inputs.shape[2];
  if (T < 1 || T > kMostShortSteps || B < 1 || B >= 1 << 30) return false;
  const bool learning = !targets.is_none();
  if (learning) {
    if (!sequence(targets, batch.targets, d.loss.ids, d.output_size)) return false;
    if (batch.targets.shape[1] != T || batch.targets.shape[2] != B) return false;
    require_apart(job);
  }
  if (state.is_none()) return true;
  if (!is_plain(state) || view(state).rank != 4) return false;
  batch.state = per_model(state, "state", 1, {d.L, d.state_planes(learning), B, d.width});
  return batch.state.type == job.type;
}

// The outputs, the loss and the state; or None, with nothing changed, where the general path has to take over. With
// `poison`, which the tests set, the results start as NaN.
py::object run_short(const KnownDesign& known, const py::list& models, py::handle inputs, py::handle targets,
                     py::handle state, bool batch_first, bool poison, int threads) {
  ModelStore store;
  std::optional<Job> read;
  try {
    read.emplace(read_models(known, models, store));
    if (models.size() != 1 || !read_short(*read, inputs, targets, state, batch_first)) return py::none();
  } catch (const std::exception&) {
    return py::none();
  }
  Job& job = *read;
  const Design& d = job.design;
  const auto result = [&](Array& array, Shape shape, bool swap_first_axes = false) {
    array = {true, nullptr, job.type, int(shape.size())};
    std::copy(shape.begin(), shape.end(), array.shape);
    const py::object tensor = new_tensor(array, swap_first_axes);
    if (poison) tensor.attr("fill_")(NAN);
    array = array.repeated(1);
    return tensor;
  };
  const bool learning = bool(job.batch.targets);
  const py::tuple tensors =
      py::make_tuple(result(job.results.outputs, {job.batch.T, job.batch.B, d.K}, batch_first),
                     learning ? result(job.results.loss, {}) : py::none(),
                     result(job.results.state, {d.L, d.state_planes(learning), job.batch.B, d.width}));
  Fault fault = kOk;
  launch(job, threads, &fault);
  return fault == kOk ? py::object(tensors) : py::none();
}

}  // namespace

void bind_online(py::module_& module) {
  bind_claim(module);
  py::class_<KnownDesign>(module, "Design").def(py::init<py::handle>());
  module.def("run_online", run);
  module.def("run_online_short", run_short);
}

}  // namespace cola
