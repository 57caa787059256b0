// Reads the arguments of cola_kernels/cpu/slp.py into the jobs of slp/jobs.h.
#include "bindings/reading.h"
#include "slp/jobs.h"

namespace cola {
namespace {

using namespace slp;

template <class Value>
Value field(py::handle object, const char* name) {
  return object.attr(name).cast<Value>();
}

// The place of `name` among the members of an enum.
template <class Enum>
Enum choose(py::handle name, std::initializer_list<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), name.cast<std::string_view>());
  require(found != names.end(), "an option");
  return Enum(found - names.begin());
}

Rule read_rule(const py::tuple& rule, Index rows, Index columns) {
  const auto [a, b, c, d] = rule[1].cast<std::tuple<double, double, double, double>>();
  const auto [pre, post] = rule[2].cast<std::pair<Index, Index>>();
  require(pre >= 0 && post >= 0, "a radius");
  return {choose<Form>(rule[0], {"gain", "share", "copy"}),
          {a, b, std::min(pre, std::max<Index>(columns - 1, 0))},
          {c, d, std::min(post, std::max<Index>(rows - 1, 0))},
          rule[3].cast<std::string_view>() == "sum"};
}

Layer read_layer(py::handle layer, Type type, Index inputs) {
  const Index units = view(layer.attr("weight")).shape[1];
  require(inputs >= 1 && units >= 1, "a size");
  return {needed(layer.attr("weight"), "a weight", type, {inputs, units}),
          needed(layer.attr("bias"), "a bias", type, {units}),
          optional(layer.attr("mask"), "a mask", Type::u8, {inputs, units}),
          read_rule(layer.attr("rule"), inputs, units), field<double>(layer, "lr")};
}

Encoding read_encoding(py::handle encoding) {
  require(field<Index>(encoding, "steps") >= 1, "steps");
  return {field<Index>(encoding, "steps"), std::uint32_t(field<Index>(encoding, "first")),
          field<std::uint32_t>(encoding, "step")};
}

Array read_samples(py::handle inputs) {
  const Array samples = view(inputs);
  require(samples.rank == 2 && samples.shape[1] >= 1, "inputs");
  return samples;
}

// int64 [count], each below `limit`.
Array read_ids(py::handle tensor, const char* name, Index count, Index limit) {
  const Array ids = needed(tensor, name, Type::i64, {count});
  require(std::all_of(ids.at<Index>(), ids.at<Index>() + count, [&](Index id) { return id >= 0 && id < limit; }), name);
  return ids;
}

int run_dense(py::tuple rule, py::handle update, py::handle mask, py::handle column_gain, py::handle result,
              int threads) {
  const Array matrix = view(update);
  const Type type = real_type(matrix, "the update");
  const Index m = matrix.shape[0], n = matrix.shape[1];
  const DenseJob job{read_rule(rule, m, n), needed(update, "the update", type, {m, n}),
                     per_model(mask, "the mask", 1, {m, n})[0], needed(result, "the result", type, {m, n}),
                     optional(column_gain, "the columns' gain", Type::f64, {n})};
  const py::gil_scoped_release unlocked;
  return int(with_isa([&](auto isa) { return slp::dense<isa()>(job, runtime(threads)); }));
}

// The kernel checks the pattern itself.
int run_sparse(py::tuple rule, Index rows, Index columns, py::handle starts, py::handle indices, py::handle update,
               py::handle column_gain, py::handle result) {
  const Array values = view(update);
  const Type type = real_type(values, "the update"),
             index_type = view(indices).type == Type::i32 ? Type::i32 : Type::i64;
  const Index count = values.shape[0];
  require(rows >= 0 && columns >= 0 && std::max(rows, columns) <= 1 << 30 && !starts.is_none(), "the shape");
  const SparseJob job{read_rule(rule, rows, columns),
                      rows,
                      columns,
                      per_model(starts, "the rows' starts", 1, {rows + 1})[0],
                      needed(indices, "the columns", index_type, {count}),
                      needed(update, "the update", type, {count}),
                      needed(result, "the result", type, {count}),
                      optional(column_gain, "the columns' gain", Type::f64, {columns})};
  const py::gil_scoped_release unlocked;
  return int(with_isa([&](auto isa) { return sparse<isa()>(job); }));
}

void run_network(py::handle options, py::handle encoding, py::handle hidden, py::handle output, py::handle inputs,
                 py::tuple lesson, py::handle scores, py::handle rates, int threads) {
  const Neuron neuron{field<double>(options, "leak"), field<double>(options, "synapse"),
                      field<double>(options, "conductance"), field<int>(options, "refractory"),
                      field<std::string>(options, "reset") == "zero"};
  const Type type = real_type(view(scores), "scores");
  const Array samples = read_samples(inputs);
  const Layer first = read_layer(hidden, type, samples.shape[1]),
              second = read_layer(output, type, first.bias.shape[0]);
  const Index N = samples.shape[0], H = first.bias.shape[0], K = second.bias.shape[0],
              batch = field<Index>(options, "batch_size");
  const bool learning = !lesson[0].is_none();
  const Index count = learning ? view(lesson[1]).shape[0] : N;
  NetworkJob job{field<std::string>(options, "engine") == "spiking",
                 read_encoding(encoding),
                 neuron,
                 first,
                 second,
                 choose<Stdp>(options.attr("stdp"), {"post", "pre", "symmetric"}),
                 batch,
                 field<double>(options, "weight_decay"),
                 samples};
  job.scores = needed(scores, "scores", type, {count, K}), job.rates = optional(rates, "rates", type, {count, H + K});
  if (learning) {
    require(batch >= 1, "batch_size");
    job.labels = read_ids(lesson[0], "labels", N, K), job.order = read_ids(lesson[1], "order", count, N);
    job.lr_scale = per_model(lesson[2], "lr_scale", 1, {(count + batch - 1) / batch})[0];
    require(job.lr_scale.type == Type::f64, "lr_scale");
    job.seen = needed(lesson[3], "seen", Type::i64, {});
  }
  bool finished;
  {
    const py::gil_scoped_release unlocked;
    finished = with_isa([&](auto isa) { return network<isa()>(job, runtime(threads)); });
  }
  if (!finished) throw py::error_already_set();
}

void run_currents(py::handle encoding, bool backward, py::handle inputs, py::handle weight, py::handle bias,
                  py::handle values, int threads) {
  const Array samples = read_samples(inputs), matrix = view(weight);
  const Type type = real_type(matrix, "a weight");
  const Encoding spikes = read_encoding(encoding);
  const Index n = matrix.shape[1];
  const CurrentsJob job{spikes,
                        backward,
                        samples,
                        needed(weight, "a weight", type, {samples.shape[1], n}),
                        needed(bias, "a bias", type, {n}),
                        needed(values, "the currents", type, {samples.shape[0], spikes.steps, n})};
  const py::gil_scoped_release unlocked;
  with_isa([&](auto isa) { currents<isa()>(job, runtime(threads)); });
}

void run_lif(double leak, bool backward, py::handle from, py::handle potentials, py::handle to, int threads) {
  const Array first = view(from);
  const auto alike = [&](py::handle tensor) {
    return needed(tensor, "a layer's values", real_type(first, "a layer's values"),
                  {first.shape[0], first.shape[1], first.shape[2]});
  };
  const LifJob job{leak, backward, alike(from), alike(potentials), alike(to)};
  const py::gil_scoped_release unlocked;
  with_isa([&](auto isa) { lif<isa()>(job, runtime(threads)); });
}

}  // namespace

void bind_slp(py::module_& module) {
  module.def("slp_dense", run_dense);
  module.def("slp_sparse", run_sparse);
  module.def("slp_network", run_network);
  module.def("slp_currents", run_currents);
  module.def("slp_lif", run_lif);
}

}  // namespace cola
