// Self-lateral propagation. cola_kernels/cpu/slp.py is the only caller, and shapes and types are checked above it.
#include <pybind11/numpy.h>

#include "bindings/bindings.h"
#include "slp/jobs.h"

namespace cola {
namespace {

using namespace slp;

// Like view(), but also for NumPy arrays, which may be read-only.
Array borrow(py::handle object) {
  if (!py::isinstance<py::array>(object)) return view(object);
  const auto source = py::reinterpret_borrow<py::array>(object);
  const Index size = source.itemsize();
  const Type whole = size == 1 ? Type::u8 : size == 4 ? Type::i32 : Type::i64;
  const Type type = source.dtype().kind() != 'f' ? whole : size == 4 ? Type::f32 : Type::f64;
  Array array{true, static_cast<char*>(const_cast<void*>(source.data())), type, int(source.ndim())};
  std::copy_n(source.shape(), array.rank, array.shape);
  std::copy_n(source.strides(), array.rank, array.stride);
  return array;
}

template <class Value>
Value field(py::handle object, const char* name) {
  return object.attr(name).cast<Value>();
}

// The place of `name` among the members of an enum.
template <class Enum>
Enum choose(py::handle name, std::initializer_list<std::string_view> names) {
  return Enum(std::find(names.begin(), names.end(), name.cast<std::string_view>()) - names.begin());
}

Rule read_rule(const py::tuple& rule, Index rows, Index columns) {
  const auto [a, b, c, d] = rule[1].cast<std::tuple<double, double, double, double>>();
  const auto [pre, post] = rule[2].cast<std::pair<Index, Index>>();
  return {choose<Form>(rule[0], {"gain", "share", "copy"}),
          {a, b, std::min(pre, std::max<Index>(columns - 1, 0))},
          {c, d, std::min(post, std::max<Index>(rows - 1, 0))},
          rule[3].cast<std::string_view>() == "sum"};
}

Layer read_layer(py::handle layer) {
  const Array weight = view(layer.attr("weight"));
  return {weight, view(layer.attr("bias")), view(layer.attr("mask")),
          read_rule(layer.attr("rule"), weight.shape[0], weight.shape[1]), field<double>(layer, "lr")};
}

Encoding read_encoding(py::handle encoding) {
  return {field<Index>(encoding, "steps"), std::uint32_t(field<Index>(encoding, "first")),
          field<std::uint32_t>(encoding, "step")};
}

int run_dense(py::tuple rule, py::handle update, py::handle mask, py::handle column_gain, py::handle result,
              int threads) {
  const Array matrix = borrow(update);
  const DenseJob job{read_rule(rule, matrix.shape[0], matrix.shape[1]), matrix, borrow(mask), borrow(result),
                     borrow(column_gain)};
  const py::gil_scoped_release unlocked;
  return int(with_isa([&](auto isa) { return slp::dense<isa()>(job, runtime(threads)); }));
}

int run_sparse(py::tuple rule, Index rows, Index columns, py::handle starts, py::handle indices, py::handle update,
               py::handle column_gain, py::handle result) {
  const SparseJob job{read_rule(rule, rows, columns),
                      rows,
                      columns,
                      borrow(starts),
                      borrow(indices),
                      borrow(update),
                      borrow(result),
                      borrow(column_gain)};
  const py::gil_scoped_release unlocked;
  return int(with_isa([&](auto isa) { return sparse<isa()>(job); }));
}

void run_network(py::handle options, py::handle encoding, py::handle hidden, py::handle output, py::handle inputs,
                 py::tuple lesson, py::handle scores, py::handle rates, int threads) {
  const Neuron neuron{field<double>(options, "leak"), field<double>(options, "synapse"),
                      field<double>(options, "conductance"), field<int>(options, "refractory"),
                      field<std::string>(options, "reset") == "zero"};
  const NetworkJob job{field<std::string>(options, "engine") == "spiking",
                       read_encoding(encoding),
                       neuron,
                       read_layer(hidden),
                       read_layer(output),
                       choose<Stdp>(options.attr("stdp"), {"post", "pre", "symmetric"}),
                       field<Index>(options, "batch_size"),
                       field<double>(options, "weight_decay"),
                       borrow(inputs),
                       borrow(lesson[0]),
                       borrow(lesson[1]),
                       borrow(lesson[2]),
                       view(scores),
                       view(rates),
                       view(lesson[3])};
  bool finished;
  {
    const py::gil_scoped_release unlocked;
    finished = with_isa([&](auto isa) { return network<isa()>(job, runtime(threads)); });
  }
  if (!finished) throw py::error_already_set();
}

void run_currents(py::handle encoding, bool backward, py::handle inputs, py::handle weight, py::handle bias,
                  py::handle values, int threads) {
  const CurrentsJob job{read_encoding(encoding), backward, borrow(inputs), view(weight), view(bias), view(values)};
  const py::gil_scoped_release unlocked;
  with_isa([&](auto isa) { currents<isa()>(job, runtime(threads)); });
}

void run_lif(double leak, bool backward, py::handle from, py::handle potentials, py::handle to, int threads) {
  const LifJob job{leak, backward, view(from), view(potentials), view(to)};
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
