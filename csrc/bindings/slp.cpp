// Reads the arguments of cola_kernels/cpu/slp.py into the jobs of slp/jobs.h.
#include <pybind11/numpy.h>

#include <array>

#include "bindings/reading.h"
#include "slp/jobs.h"

namespace cola::slp {
namespace {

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

// Up to here a dense call runs on one thread, and is over too soon to be worth releasing the GIL.
constexpr Index kMostSmallEntries = 1 << 15;

// The items of a tuple of exactly N floats or integers, all from 0 to `most`.
template <std::size_t N>
bool read_plain_numbers(py::handle tuple, bool whole, double most, std::array<double, N>& numbers) {
  if (!PyTuple_CheckExact(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != N) return false;
  for (std::size_t i = 0; i < N; ++i) {
    PyObject* item = PyTuple_GET_ITEM(tuple.ptr(), i);
    int overflow;  // gives -1
    numbers[i] = PyLong_CheckExact(item)              ? PyLong_AsLongAndOverflow(item, &overflow)
                 : PyFloat_CheckExact(item) && !whole ? PyFloat_AS_DOUBLE(item)
                                                      : -1;
    if (!(numbers[i] >= 0 && numbers[i] <= most)) return false;
  }
  return true;
}

bool is_text(py::handle object, const char* text) {
  return PyUnicode_CheckExact(object.ptr()) && PyUnicode_CompareWithASCIIString(object.ptr(), text) == 0;
}

// `gain` if `radii` is a null handle, and otherwise `spread`, on a user's unchecked arguments. On a small NumPy array,
// Python's checks would take longer than the kernel. Returns None where the general path has to take over.
py::object run_small(py::handle update, py::handle strengths, py::handle radii, py::handle choice) {
  using Api = py::detail::npy_api;
  if (Py_TYPE(update.ptr()) != Api::get().PyArray_Type_) return py::none();
  const auto given = py::reinterpret_borrow<py::array>(update);
  static const py::handle f32 = py::dtype::of<float>().release(), f64 = py::dtype::of<double>().release();
  constexpr int kPlain = py::array::c_style | Api::NPY_ARRAY_ALIGNED_;
  const py::dtype dtype = given.dtype();
  if (given.ndim() != 2 || (given.flags() & kPlain) != kPlain || !(dtype.is(f32) || dtype.is(f64))) return py::none();
  const Index m = given.shape(0), n = given.shape(1);
  const bool is_gain = !radii, is_second = is_text(choice, is_gain ? "sum" : "copy");
  std::array<double, 4> s;
  std::array<double, 2> r{};
  if (m * n < 1 || m * n > kMostSmallEntries || !(is_second || is_text(choice, is_gain ? "max" : "share")) ||
      !read_plain_numbers(strengths, false, 1000, s) || !(is_gain || read_plain_numbers(radii, true, 1 << 30, r))) {
    return py::none();
  }
  DenseJob job;
  job.rule.form = is_gain ? Form::gain : is_second ? Form::copy : Form::share;
  job.rule.pre = {s[0], s[1], std::min<Index>(r[0], n - 1)};
  job.rule.post = {s[2], s[3], std::min<Index>(r[1], m - 1)};
  job.rule.sum = is_second;
  auto result = py::reinterpret_steal<py::array>(Api::get().PyArray_NewFromDescr_(
      Api::get().PyArray_Type_, dtype.inc_ref().ptr(), 2, given.shape(), nullptr, nullptr, 0, nullptr));
  if (!result) throw py::error_already_set();
  job.update = {true, (char*)given.data(), dtype.is(f32) ? Type::f32 : Type::f64, 2, {m, n}};
  job.result = job.update;
  job.result.data = (char*)result.data();
  const auto fault = with_isa([&](auto isa) { return slp::dense<isa()>(job, runtime(1)); });
  return fault == slp::Fault::none ? py::object(std::move(result)) : py::none();
}

// The kernel checks the pattern itself.
int run_sparse(py::tuple rule, Index rows, Index columns, py::handle starts, py::handle indices, py::handle update,
               py::handle column_gain, py::handle result, int threads) {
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
  return int(with_isa([&](auto isa) { return sparse<isa()>(job, runtime(threads)); }));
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
  job.scores = needed(scores, "scores", type, {count, K});
  job.rates = optional(rates, "rates", type, {count, H + K});
  if (learning) {
    require(batch >= 1, "batch_size");
    job.labels = read_ids(lesson[0], "labels", N, K);
    job.order = read_ids(lesson[1], "order", count, N);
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
}  // namespace cola::slp

void cola::bind_slp(py::module_& module) {
  using namespace slp;
  module.def("slp_dense", run_dense);
  module.def("slp_small_spread", run_small);
  module.def("slp_small_gain", [](py::handle update, py::handle strengths, py::handle sigma) {
    return run_small(update, strengths, {}, sigma);
  });
  module.def("slp_sparse", run_sparse);
  module.def("slp_network", run_network);
  module.def("slp_currents", run_currents);
  module.def("slp_lif", run_lif);
}
