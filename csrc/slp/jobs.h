// What the bindings hand to the SLP kernels. Weights are [pre, post]; every array but `inputs` and the masks is
// contiguous.
#pragma once

#include "common/array.h"
#include "common/isa.h"
#include "common/team.h"

namespace cola::slp {

enum class Form { gain, share, copy };

// One side of a synapse: its axon (pre, a row) or its dendrite (post, a column).
struct Side {
  double ltp = 0, ltd = 0;
  Index radius = 0;  // below the length of the line

  bool acts() const { return radius && (ltp || ltd); }
};

struct Rule {
  Form form = Form::copy;
  Side pre, post;
  bool sum = false;  // gain's sigma is x / sum(x), not x / max(x)

  Rule transposed() const { return {form, post, pre, sum}; }
};

// A fault leaves the result undefined.
enum class Fault { none, value, row_starts, column, order };
constexpr double kLargestValue = 1e12;

struct DenseJob {
  Rule rule;
  Array update, mask, result;  // [m, n]; the mask is optional
  Array column_gain;           // optional [n], float64: the last term of Eq. 12
};

struct SparseJob {
  Rule rule;
  Index rows, columns;  // at most 2^30
  Array starts, indices, update, result;
  Array column_gain;
};

enum class Stdp { post, pre, symmetric };

struct Layer {
  Array weight, bias, mask;
  Rule rule;
  double lr;
};

struct Neuron {
  double leak, synapse, conductance;
  int refractory;
  bool reset_to_zero;
};

// Sample s draws its input spikes from stream `first + s * step`.
struct Encoding {
  Index steps;
  std::uint32_t first, step;
};

struct NetworkJob {
  bool spiking;
  Encoding encoding;  // the rate engine takes `steps` free steps
  Neuron neuron;
  Layer hidden, output;
  Stdp stdp;
  Index batch_size;
  double weight_decay;
  Array inputs;                   // [N, D] float32, any strides
  Array labels, order, lr_scale;  // [N], [samples] int64 and [batches] float64; absent when not learning
  Array scores, rates;            // [samples, K] and optional [samples, H + K], from the free phase
  Array seen;                     // int64 counter of the samples learnt from
};

// currents[b, t] = bias + spikes[b, t] weight, or with `backward`, weight = the gradient for that of the currents.
struct CurrentsJob {
  Encoding encoding;
  bool backward;
  Array inputs, weight, bias, currents;
};

// Forward: `from` is the currents and `to` the spikes. Backward: the gradients of the spikes and of the currents.
struct LifJob {
  double leak;
  bool backward;
  Array from, potentials, to;  // [B, T, H]
};

template <Isa>
Fault dense(const DenseJob& job, const Runtime& runtime);
template <Isa>
Fault sparse(const SparseJob& job, const Runtime& runtime);
// False after Ctrl-C.
template <Isa>
bool network(const NetworkJob& job, const Runtime& runtime);
template <Isa>
void currents(const CurrentsJob& job, const Runtime& runtime);
template <Isa>
void lif(const LifJob& job, const Runtime& runtime);

}  // namespace cola::slp
