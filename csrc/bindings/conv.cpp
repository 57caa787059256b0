// Reads the records of cola_kernels/spec/conv.py into a Job.
#include "bindings/design.h"
#include "conv/job.h"

namespace cola::conv {
namespace {

// The places of the tensors that the readout and the statistics are read from.
enum HeadSlot { kReadout, kReadoutLead, kStats, kNorms, kHeadSlots };

Design read_head(py::handle head) {
  Design d{};
  d.L = 1;
  d.K = COLA_FIELD(head, "outputs").cast<Index>();
  d.output_size = COLA_FIELD(head, "output_size").cast<Index>();
  d.width = COLA_FIELD(head, "width").cast<Index>();
  d.loss = read_loss(COLA_FIELD(head, "loss"));
  d.update = Update(choice(head, "update", {"normalized", "sgd"}));
  require(d.width >= 1 && d.output_size >= 1 && d.K == d.output_size * d.loss.outputs_per_target, "a size");
  d.layers.resize(1);
  d.layers[0].units = d.width;
  d.layers[0].cell.outputs = 1;
  d.readout = {kReadout, d.update == Update::sgd ? kAbsent : kReadoutLead, kAbsent};
  d.stats = kStats;
  d.norms = kNorms;
  return d;
}

// Of this shape and type, with any strides that do not repeat an element.
Array strided(py::handle tensor, Type type, Shape shape) {
  const Array array = per_model(tensor, "a weight", 1, shape)[0];
  require(array && array.type == type, "a weight");
  for (int axis = 0; axis < array.rank; ++axis) require(array.shape[axis] == 1 || array.stride[axis], "a weight");
  return array;
}

// From [out, in, 3, 3] to [out, 3, 3, in].
Array channels_last(Array kernel) {
  std::rotate(kernel.shape + 1, kernel.shape + 2, kernel.shape + 4);
  std::rotate(kernel.stride + 1, kernel.stride + 2, kernel.stride + 4);
  return kernel;
}

// Cuts a flat tensor into contiguous pieces, in turn.
class Pieces {
 public:
  Pieces(py::handle tensor, Type type) : rest_(optional(tensor, "a buffer", type, {view(tensor).shape[0]})) {}

  Array take(Shape shape) {
    if (!rest_) return {};
    Array piece{true, rest_.data, rest_.type, int(shape.size())};
    std::copy(shape.begin(), shape.end(), piece.shape);
    Index count = 1;
    for (int axis = piece.rank - 1; axis >= 0; --axis) {
      piece.stride[axis] = count * item_size(piece.type);
      count *= piece.shape[axis];
    }
    require(count <= rest_.shape[0], "a buffer");
    rest_.data += count * item_size(piece.type);
    rest_.shape[0] -= count;
    return piece;
  }

  bool is_used_up() const { return !rest_ || rest_.shape[0] == 0; }

 private:
  Array rest_;
};

// The job's images are known. Fills in its weights, and the head's tensors in `slots`.
void read_model(py::handle model, Job& job, void** slots) {
  const Design& d = job.head.design;
  const py::dict tensors = COLA_FIELD(model, "tensors");
  const auto tensor = [&](const std::string& name) -> py::handle {
    PyObject* found = PyDict_GetItemString(tensors.ptr(), name.c_str());
    require(found && found != Py_None, "a weight or buffer");
    return found;
  };
  const Type type = job.type = real_type(view(tensor("norms")), "the model");
  Pieces norms(tensor("encoder_norms"), type), leads(d.averaged() ? tensor("encoder_lead") : Py_None, type);
  Index channels = job.images.shape[2];
  for (py::handle given : COLA_FIELD(model, "encoder")) {
    const Fields fields(given, 3);
    const Index outs = view(fields[0]).shape[0];
    require(outs >= 1, "a size");
    EncoderLayer layer;
    layer.kernel.weight = channels_last(strided(fields[0], type, {outs, channels, 3, 3}));
    layer.kernel.lead = channels_last(leads.take({outs, channels, 3, 3}));
    layer.bias = {strided(fields[1], type, {outs}), leads.take({outs})};
    layer.norms = norms.take({2 + outs});
    layer.trained = fields[2].cast<bool>();
    job.encoder.push_back(layer);
    channels = outs;
  }
  require(norms.is_used_up() && leads.is_used_up(), "the encoder");
  job.encoder_lr_ratio = COLA_FIELD(model, "encoder_lr_ratio").cast<double>();

  const Index H = d.width;
  const auto learnt = [&](const std::string& name, Shape shape) -> Learnt {
    return {strided(tensor(name), type, shape), d.averaged() ? strided(tensor(name + "_lead"), type, shape) : Array{}};
  };
  job.recurrent_kernel = learnt("weight", {H, 3, 3, H});
  job.input_kernel = learnt("input_weight", {H, 3, 3, channels});
  job.bias = learnt("bias", {H});
  slots[kReadout] = needed(tensor("readout"), "readout", type, {d.K, H + 1}).data;
  if (d.averaged()) slots[kReadoutLead] = needed(tensor("readout_lead"), "readout_lead", type, {d.K, H + 1}).data;
  slots[kStats] = needed(tensor("stats"), "stats", type, {kStatSignal + 1, H}).data;
  slots[kNorms] = needed(tensor("norms"), "norms", type, {kNormPre + 1}).data;
  job.head.model.tensors = slots;
  job.head.model.settings = read_settings(COLA_FIELD(model, "settings"));
}

Array shaped(py::handle tensor, const char* name, Shape shape) { return per_model(tensor, name, 1, shape)[0]; }

// A state has one axis too many for `shaped`.
Array read_state(py::handle tensor, const Job& job) {
  const Array state = view(tensor);
  Index shape[] = {kStatePrivate, job.images.shape[3], job.images.shape[4], job.head.batch.B, job.head.design.width};
  for (std::size_t l = 0; l < job.encoder.size(); ++l) {
    for (int axis : {1, 2}) shape[axis] = ceil_div(shape[axis], 2);
  }
  require(!state || (state.type == job.type && std::equal(shape, shape + 5, state.shape, state.shape + state.rank)),
          "state");
  return state;
}

void read_batch(py::handle given, Job& job) {
  const Design& d = job.head.design;
  Batch& batch = job.head.batch;
  const Index T = batch.T = view(COLA_FIELD(given, "inputs")).shape[0], B = batch.B = job.images.shape[1];
  require(T >= 1 && (job.still || T == job.images.shape[0]), "inputs");
  batch.per_sequence = COLA_FIELD(given, "per_sequence").cast<bool>();
  batch.lengths = shaped(COLA_FIELD(given, "lengths"), "lengths", {B});
  batch.resets = shaped(COLA_FIELD(given, "resets"), "resets", {T, B});
  batch.step_weights = shaped(COLA_FIELD(given, "step_weights"), "step_weights", {T, B});
  batch.schedule = shaped(COLA_FIELD(given, "schedule"), "lr", {T});
  const auto targets = [&](Shape shape) { return shaped(COLA_FIELD(given, "targets"), "targets", shape); };
  if (d.loss.ids) {
    batch.targets = batch.per_sequence ? targets({B}) : targets({T, B});
  } else {
    batch.targets = batch.per_sequence ? targets({B, d.output_size}) : targets({T, B, d.output_size});
  }
  if (const Array& all = job.state = read_state(COLA_FIELD(given, "state"), job)) {
    batch.state = {
        true, all.data, all.type, 4, {1, kStatePrivate, B, d.width}, {0, all.stride[0], all.stride[3], all.stride[4]}};
  }
}

void read_results(py::handle given, py::handle images, Job& job) {
  const Batch& batch = job.head.batch;
  Results& results = job.head.results;
  job.new_state = read_state(COLA_FIELD(given, "state"), job);
  results.outputs = optional(COLA_FIELD(given, "outputs"), "outputs", job.type, {batch.T, batch.B, job.head.design.K});
  results.loss = optional(COLA_FIELD(given, "loss"), "loss", job.type, {});
  require(job.new_state && (job.new_state.shape[4] == 1 || job.new_state.stride[4] == item_size(job.type)),
          "the new state");
  require(bool(results.loss) == bool(batch.targets), "the choice of results");
  if (const Array grad = view(COLA_FIELD(given, "input_grad"))) {
    const Array like = view(images);
    require(batch.targets && is_dense(grad, job.type) &&
                std::equal(like.shape, like.shape + like.rank, grad.shape, grad.shape + grad.rank),
            "input_grad");
    job.input_grad = job.still ? grad.repeated(1) : grad;
  }
}

py::object run_conv(py::handle model, py::handle batch, py::handle images, py::handle results, py::handle showing,
                    int threads) {
  const Design head = read_head(COLA_FIELD(model, "head"));
  Job job{{head, {}, {}, {}}};
  const Array given = view(images);
  require((given.rank == 4 || given.rank == 5) && !std::count(given.shape, given.shape + given.rank, 0), "inputs");
  job.still = given.rank == 4;
  job.images = job.still ? given.repeated(1) : given;
  void* slots[kHeadSlots] = {};
  try {
    read_model(model, job, slots);
  } catch (const py::builtin_exception&) {
    return py::none();
  }
  read_batch(batch, job);
  read_results(results, images, job);
  job.showing = optional(showing, "showing", job.type, {kShowingWeights + job.head.batch.B});
  Fault fault = kOk;
  run_watched(threads,
              [&](auto isa, const Runtime& allowed, Watch& watch) { fault = conv::run<isa()>(job, allowed, watch); });
  return py::int_(int(fault));
}

}  // namespace
}  // namespace cola::conv

void cola::bind_conv(py::module_& module) { module.def("run_conv", conv::run_conv); }
