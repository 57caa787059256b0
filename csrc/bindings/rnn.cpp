// Reads the named tuples of cola_kernels/scan_job.py into the jobs of rnn/job.h.
#include "bindings/reading.h"
#include "rnn/job.h"

namespace cola {
namespace {

// A contiguous tensor with the inputs' leading axes.
Array sequence(py::handle tensor, const char* name, const rnn::Layer& layer, Index width) {
  return layer.inputs.rank == 3 ? optional(tensor, name, layer.type, {layer.T, layer.B, width})
                                : optional(tensor, name, layer.type, {layer.N(), width});
}

void read_steps(rnn::Layer& layer, const Array& sizes) {
  const Array& inputs = layer.inputs;
  require(sizes ? inputs.rank == 2 && sizes.rank == 1 && sizes.shape[0] : inputs.rank == 3, "inputs");
  layer.T = (sizes ? sizes : inputs).shape[0], layer.B = sizes ? sizes.get<Index>(0) : inputs.shape[1];
  layer.starts.resize(layer.T + 1);
  for (Index t = 0, most = layer.B; t < layer.T; ++t) {
    const Index live = sizes ? sizes.get<Index>(t) : layer.B;
    require(live >= 1 && live <= most && (!sizes || live <= inputs.shape[0]), "batch_sizes");
    layer.starts[t + 1] = layer.starts[t] + live, most = live;
  }
  require(layer.T >= 1 && (!sizes || layer.N() == inputs.shape[0]), "batch_sizes");
}

rnn::Layer read_layer(const Fields& f, py::handle outputs) {
  rnn::Layer layer;
  layer.inputs = view(f[0]);
  const Type type = layer.type = real_type(layer.inputs, "inputs");
  read_steps(layer, view(f[1]));
  layer.directions = f[4].cast<int>(), layer.relu = f[5].cast<bool>();
  require(layer.directions == 1 || layer.directions == 2, "directions");

  const Index count = Index(py::len(f[3])) == 4 * layer.directions ? 4 : 2;
  const Fields weights(f[3], count * layer.directions);
  const Index H = layer.H = view(weights[1]).shape[0], D = layer.D = layer.inputs.shape[layer.inputs.rank - 1];
  require(H >= 1 && D >= 1, "a size");
  for (int d = 0; d < layer.directions; ++d) {
    const auto weight = [&](Index i, Shape shape) {
      return i < count ? needed(weights[d * count + i], "a weight", type, shape) : Array{};
    };
    layer.weights[d] = {weight(0, {H, D}), weight(1, {H, H}), {weight(2, {H}), weight(3, {H})}};
  }
  layer.h_0 = optional(f[2], "h_0", type, {layer.directions, layer.B, H});
  layer.outputs = sequence(outputs, "outputs", layer, layer.directions * H);
  require(bool(layer.outputs), "outputs");
  return layer;
}

void forward(py::handle given, py::handle outputs, py::handle last, int threads) {
  const rnn::Layer layer = read_layer(Fields(given, 6), outputs);
  const Array h_n = needed(last, "h_n", layer.type, {layer.directions, layer.B, layer.H});
  run_watched(threads,
              [&](auto isa, const Runtime& allowed, Watch& watch) { rnn::forward<isa()>(layer, h_n, allowed, watch); });
}

void backward(py::handle given, py::handle outputs, py::handle g, py::handle g_n, py::handle cola, py::handle grads,
              int threads) {
  const rnn::Layer layer = read_layer(Fields(given, 6), outputs);
  const Type type = layer.type;
  const Index H = layer.H;
  const Shape state = {layer.directions, layer.B, H};
  rnn::Backward job{view(g), optional(g_n, "the gradient of h_n", type, state)};
  require(!job.g || (job.g.type == type && job.g.rank == layer.outputs.rank &&
                     std::equal(job.g.shape, job.g.shape + job.g.rank, layer.outputs.shape)),
          "the gradient of the outputs");
  if (!cola.is_none()) {
    const Fields f(cola, 3);
    job.stats = needed(f[0], "stats", type, {layer.directions, rnn::kGainRows, H});
    job.settings = read_settings(f[1]), job.track = f[2].cast<bool>();
  }
  const Fields f(grads, 3);
  job.input_grad = sequence(f[0], "a gradient", layer, layer.D);
  job.h_0_grad = optional(f[1], "a gradient", type, state);
  for (int d = 0; !f[2].is_none() && d < layer.directions; ++d) {
    const auto grad = [&](Index i, Shape shape) {
      return needed(Fields(f[2], 3 * layer.directions)[3 * d + i], "a gradient", type, shape);
    };
    job.weight_grads[d] = {grad(0, {H, layer.D}), grad(1, {H, H}), grad(2, {H})};
  }
  run_watched(threads, [&](auto isa, const Runtime& allowed, Watch& watch) {
    rnn::backward<isa()>(layer, job, allowed, watch);
  });
}

void signal(py::handle s, py::handle slope, py::handle stats, py::handle prev, py::handle scored, py::handle settings,
            py::handle delta, py::handle now, int threads) {
  const Array first = view(s);
  const Type type = real_type(first, "s");
  const Index B = first.shape[0], H = first.shape[1];
  const rnn::SignalJob job{type,
                           B,
                           H,
                           needed(s, "s", type, {B, H}),
                           needed(slope, "slope", type, {B, H}),
                           needed(stats, "stats", type, {rnn::kGainRows, H}),
                           optional(prev, "prev", type, {rnn::kPrevRows, B, H}),
                           per_model(scored, "scored", 1, {B})[0],
                           needed(delta, "delta", type, {B, H}),
                           needed(now, "the next prev", type, {rnn::kPrevRows, B, H}),
                           read_settings(settings)};
  require(!job.scored || job.scored.type == Type::u8, "scored");
  run_watched(threads, [&](auto isa, const Runtime& allowed, Watch&) { rnn::signal<isa()>(job, allowed); });
}

}  // namespace

void bind_rnn(py::module_& module) {
  module.def("rnn_forward", forward);
  module.def("rnn_backward", backward);
  module.def("teaching_signal", signal);
}

}  // namespace cola
