// Reads the records of cola_kernels/spec/scan.py into the jobs of scan/job.h, and makes the tensors of the results.
// Nothing has been checked before: whatever does not fit raises ValueError.
#include <cmath>
#include <memory>
#include <unordered_map>

#include "bindings/cells.h"
#include "bindings/reading.h"
#include "scan/job.h"

namespace cola::scan {
namespace {

struct KnownCell {
  CellSpec spec;
  Index saved_planes;
};

// Entries are frozen, so each is read once. The table keeps them alive, or another could get the same address.
std::shared_ptr<const KnownCell> known_cell(py::handle entry) {
  constexpr std::size_t kMostKnown = 256;
  static auto& table = *new std::unordered_map<PyObject*, std::pair<py::object, std::shared_ptr<const KnownCell>>>();
  if (const auto found = table.find(entry.ptr()); found != table.end()) return found->second.second;
  const CellSpec spec = read_cell(entry);
  const Index planes = with_isa([&](auto isa) { return saved_planes<isa()>(spec); });
  const auto cell = std::make_shared<const KnownCell>(KnownCell{spec, planes});
  if (table.size() == kMostKnown) table.clear();
  table[entry.ptr()] = {py::reinterpret_borrow<py::object>(entry), cell};
  return cell;
}

// Of a tensor whose memory holds its values as they are, with any strides.
Array values(py::handle tensor, const char* name) {
  if (tensor.is_none()) return {};
  Array array;
  try {
    if (COLA_FIELD(tensor, "is_neg")().ptr() == Py_False) array = view(tensor);
  } catch (const std::exception&) {
    // The check below reports it.
  }
  require(array && array.data, name);
  return array;
}

bool has_shape(const Array& array, Shape shape) {
  return std::equal(shape.begin(), shape.end(), array.shape, array.shape + array.rank);
}

// A contiguous tensor, which is None unless `expected`.
Array exactly(py::handle tensor, const char* name, Type type, Shape shape, bool expected = true) {
  const Array array = values(tensor, name);
  require(bool(array) == expected && (!array || (is_dense(array, type) && has_shape(array, shape))), name);
  return array;
}

Array if_given(py::handle tensor, const char* name, Type type, Shape shape) {
  return exactly(tensor, name, type, shape, !tensor.is_none());
}

// One layer's call, and the shapes of what goes with it.
class Call {
 public:
  Layer layer;

  // With `poison`, which the tests set, the results start as NaN.
  Call(py::handle given, bool poison) : cell_(known_cell(COLA_FIELD(given, "cell"))), poison_(poison) {
    const CellSpec& cell = cell_->spec;
    layer.cell = &cell;
    layer.inputs = values(COLA_FIELD(given, "inputs"), "inputs");
    const Type type = layer.type = real_type(layer.inputs, "inputs");
    read_steps(values(COLA_FIELD(given, "batch_sizes"), "batch_sizes"));
    const Index U = layer.U = COLA_FIELD(given, "units").cast<Index>();
    const Index D = layer.D = layer.inputs.shape[layer.inputs.rank - 1];
    require(layer.B == COLA_FIELD(given, "rows").cast<Index>(), "the number of rows");
    require(U >= 1 && U <= 1 << 30 && D >= 1, "a size");

    const py::object weights = COLA_FIELD(given, "weights"), state = COLA_FIELD(given, "state");
    layer.directions = py::len(weights) == 2 ? 2 : 1;
    for (int d = 0; d < layer.directions; ++d) layer.weights[d] = read_weights(Fields(weights, layer.directions)[d]);
    for (int n = 0; n < states() && py::len(state); ++n) {
      require(Index(py::len(state)) == states(), "the state");
      layer.state[n] = exactly(Fields(state, states())[n], "the state", type, {layer.directions, layer.B, size(n)});
    }
    const Index S = cell.traced.size(), entries = layer.Z() * cell.gates + cell.constants.size();
    layer.traces = if_given(COLA_FIELD(given, "traces"), "traces", type, {layer.B, S, entries, U});
    require(!layer.traces || (layer.directions == 1 && layer.inputs.rank == 3 && S), "traces");
  }

  int states() const { return 1 + layer.cell->state; }
  Index size(int state) const { return state ? layer.U : layer.H(); }
  Index saved_width() const { return cell_->saved_planes * layer.U; }

  // A tensor with the inputs' leading axes, and one more of this size.
  bool is_sequence(const Array& array, Index width) const {
    return array.type == layer.type && (layer.inputs.rank == 3 ? has_shape(array, {layer.T, layer.B, width})
                                                               : has_shape(array, {layer.N(), width}));
  }

  py::object make(Array& array, Shape shape) const {
    array = {true, nullptr, layer.type, int(shape.size())};
    std::copy(shape.begin(), shape.end(), array.shape);
    return make(array);
  }

  py::object make_like(Array& array, const Array& like) const {
    array = like;
    return like ? make(array) : py::none();
  }

  py::object make_sequence(Array& array, Index width) const {
    return layer.inputs.rank == 3 ? make(array, {layer.T, layer.B, width}) : make(array, {layer.N(), width});
  }

  py::list make_state(Array* arrays, int count) const {
    py::list state(count);
    for (int n = 0; n < count; ++n) state[n] = make(arrays[n], {layer.directions, layer.B, size(n)});
    return state;
  }

 private:
  py::object make(Array& array) const {
    const py::object tensor = new_tensor(array);
    if (poison_) tensor.attr("fill_")(NAN);
    return tensor;
  }

  void read_steps(const Array& sizes) {
    const Array& inputs = layer.inputs;
    require(sizes ? inputs.rank == 2 && sizes.rank == 1 && sizes.shape[0] : inputs.rank == 3, "inputs");
    require(!sizes || sizes.type == Type::i64, "batch_sizes");
    layer.T = (sizes ? sizes : inputs).shape[0];
    layer.B = sizes ? sizes.get<Index>(0) : inputs.shape[1];
    layer.starts.resize(layer.T + 1);
    for (Index t = 0, most = layer.B; t < layer.T; ++t) {
      const Index live = sizes ? sizes.get<Index>(t) : layer.B;
      require(live >= 1 && live <= most && (!sizes || live <= inputs.shape[0]), "batch_sizes");
      layer.starts[t + 1] = layer.starts[t] + live;
      most = live;
    }
    require(layer.T >= 1 && (!sizes || layer.N() == inputs.shape[0]), "batch_sizes");
  }

  Weights read_weights(py::handle given) const {
    const CellSpec& cell = *layer.cell;
    const Index sums = cell.gates * layer.U, C = cell.constants.size();
    Weights w;
    w.w_xh = exactly(COLA_FIELD(given, "w_xh"), "a weight", layer.type, {sums, layer.D});
    w.w_hh = exactly(COLA_FIELD(given, "w_hh"), "a weight", layer.type, {sums, layer.H()}, cell.recurrent);
    w.b_xh = if_given(COLA_FIELD(given, "b_xh"), "a bias", layer.type, {sums});
    w.b_hh = if_given(COLA_FIELD(given, "b_hh"), "a bias", layer.type, {sums});
    w.constants = if_given(COLA_FIELD(given, "constants"), "constants", layer.type, {C, layer.U});
    require(w.constants || !w.b_hh || C <= cell.gates, "constants");
    return w;
  }

  const std::shared_ptr<const KnownCell> cell_;
  const bool poison_;
};

// The fields of Results.
py::tuple run_forward(py::handle given, bool keep, bool poison, int threads) {
  const Call call(given, poison);
  const Layer& layer = call.layer;
  Results results;
  const bool saves = keep && call.saved_width();
  const py::tuple tensors = py::make_tuple(
      call.make_sequence(results.outputs, layer.directions * layer.H()), call.make_state(results.state, call.states()),
      saves ? call.make(results.saved, {layer.directions, layer.N(), call.saved_width()}) : py::none(),
      call.make_like(results.traces, layer.traces));
  run_watched(threads,
              [&](auto isa, const Runtime& allowed, Watch& watch) { forward<isa()>(layer, results, allowed, watch); });
  return tensors;
}

Cola read_cola(py::handle given, const Layer& layer) {
  if (given.is_none()) return {};
  Cola cola;
  cola.stats = exactly(COLA_FIELD(given, "stats"), "stats", layer.type, {layer.directions, kGainRows, layer.H()});
  cola.prev = if_given(COLA_FIELD(given, "prev"), "prev", layer.type, {kPrevRows, layer.B, layer.H()});
  cola.settings = read_settings(COLA_FIELD(given, "settings"));
  cola.track = COLA_FIELD(given, "track").cast<bool>();
  require(layer.cell->outputs == 1 && !layer.traces, "the rule");
  require(!cola.prev || (layer.directions == 1 && layer.inputs.rank == 3), "prev");
  return cola;
}

// The fields of Grads, with each direction's weights as a plain tuple.
py::tuple run_backward(py::handle given, py::handle produced, py::handle incoming, py::handle cola, py::handle wanted,
                       bool poison, int threads) {
  const Call call(given, poison);
  const Layer& layer = call.layer;
  const Index width = layer.directions * layer.H();
  Results results;
  results.outputs = values(COLA_FIELD(produced, "outputs"), "outputs");
  require(call.is_sequence(results.outputs, width) && is_dense(results.outputs, layer.type), "outputs");
  results.saved = exactly(COLA_FIELD(produced, "saved"), "saved", layer.type,
                          {layer.directions, layer.N(), call.saved_width()}, call.saved_width());

  Backward job;
  job.cola = read_cola(cola, layer);
  job.g = values(COLA_FIELD(incoming, "outputs"), "the gradient of the outputs");
  require(!job.g || call.is_sequence(job.g, width), "the gradient of the outputs");
  const py::object g_state = COLA_FIELD(incoming, "state");
  for (int n = 0; n < call.states(); ++n) {
    job.g_state[n] = if_given(Fields(g_state, call.states())[n], "the gradient of the state", layer.type,
                              {layer.directions, layer.B, call.size(n)});
  }

  py::object by_inputs = py::none(), by_state = py::none(), by_weights = py::none();
  if (COLA_FIELD(wanted, "inputs").cast<bool>()) by_inputs = call.make_sequence(job.input_grad, layer.D);
  if (COLA_FIELD(wanted, "state").cast<bool>()) {
    by_state = call.make_state(job.state_grad, job.cola.stats ? 1 : call.states());
  }
  if (COLA_FIELD(wanted, "weights").cast<bool>()) {
    py::list each(layer.directions);
    for (int d = 0; d < layer.directions; ++d) {
      const Weights& w = layer.weights[d];
      Weights& grad = job.weight_grads[d];
      each[d] = py::make_tuple(call.make_like(grad.w_xh, w.w_xh), call.make_like(grad.w_hh, w.w_hh),
                               call.make_like(grad.b_xh, w.b_xh), call.make_like(grad.b_hh, w.b_hh),
                               call.make_like(grad.constants, w.constants));
    }
    by_weights = each;
  }
  run_watched(threads, [&](auto isa, const Runtime& allowed, Watch& watch) {
    backward<isa()>(layer, results, job, allowed, watch);
  });
  return py::make_tuple(by_inputs, by_state, by_weights);
}

void run_signal(py::handle given, int threads) {
  const Array first = view(COLA_FIELD(given, "s"));
  SignalJob job;
  const Type type = job.type = real_type(first, "s");
  const Index B = job.B = first.shape[0], H = job.H = first.shape[1];
  job.s = needed(COLA_FIELD(given, "s"), "s", type, {B, H});
  job.slope = needed(COLA_FIELD(given, "slope"), "slope", type, {B, H});
  job.stats = needed(COLA_FIELD(given, "stats"), "stats", type, {kGainRows, H});
  job.prev = optional(COLA_FIELD(given, "prev"), "prev", type, {kPrevRows, B, H});
  job.scored = per_model(COLA_FIELD(given, "scored"), "scored", 1, {B})[0];
  job.delta = needed(COLA_FIELD(given, "delta"), "delta", type, {B, H});
  job.now = needed(COLA_FIELD(given, "now"), "the next prev", type, {kPrevRows, B, H});
  job.settings = read_settings(COLA_FIELD(given, "settings"));
  require(!job.scored || job.scored.type == Type::u8, "scored");
  run_watched(threads, [&](auto isa, const Runtime& allowed, Watch&) { signal<isa()>(job, allowed); });
}

}  // namespace
}  // namespace cola::scan

void cola::bind_scan(py::module_& module) {
  module.def("saved_planes", [](py::handle cell) { return scan::known_cell(cell)->saved_planes; });
  module.def("scan_forward", scan::run_forward);
  module.def("scan_backward", scan::run_backward);
  module.def("teaching_signal", scan::run_signal);
}
