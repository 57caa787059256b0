// One call of a layer with fixed weights, or of the bare rule. cola_kernels/scan_job.py describes the tensors.
#pragma once

#include "online/job.h"

namespace cola::rnn {

constexpr int kGainRows = kStatSignal;
enum PrevRow { kPrevS, kPrevDelta, kPrevSlope, kPrevScored, kPrevRows };

// The steps of one direction, numbered k = 0 ... T - 1 in its forward order.
struct Steps {
  Index T;
  const Index* starts;  // [T + 1], by time
  bool reverse;

  Index time(Index k) const { return reverse ? T - 1 - k : k; }
  Index start(Index k) const { return starts[time(k)]; }
  // The step holds rows 0 to live - 1. There are none before the first step or after the last.
  Index live(Index k) const { return k < 0 || k >= T ? 0 : starts[time(k) + 1] - start(k); }

  // In a sequence that is either [T, B, n] or packed.
  template <class Real>
  const Real* row(const Array& sequence, Index k, Index b) const {
    return sequence.rank == 3 ? sequence.at<Real>(time(k), b) : sequence.at<Real>(start(k) + b);
  }
};

// All arrays have the layer's type. Only the inputs and g may be other than contiguous.
struct Layer {
  struct Weights {
    Array xh, hh, bias[2];
  };

  Type type;
  Index T, B, D, H;
  int directions;
  bool relu;
  std::vector<Index> starts;
  Array inputs, h_0, outputs;
  Weights weights[2];

  Index N() const { return starts[T]; }
  Steps steps(int direction) const { return {T, starts.data(), direction == 1}; }
};

struct Backward {
  struct WeightGrads {
    Array xh, hh, bias;
  };

  Array g, g_n;
  Array stats;  // absent for the exact gradient
  Settings settings;
  bool track;
  Array input_grad, h_0_grad;
  WeightGrads weight_grads[2];

  bool wants_weights() const { return bool(weight_grads[0].xh); }
};

struct SignalJob {
  Type type;
  Index B, H;
  Array s, slope, stats, prev, scored, delta, now;
  Settings settings;
};

template <Isa>
void forward(const Layer& layer, const Array& h_n, const Runtime& runtime, Watch& watch);

// Leaves the statistics as they were if `watch` has stopped the call.
template <Isa>
void backward(const Layer& layer, const Backward& job, const Runtime& runtime, Watch& watch);

template <Isa>
void signal(const SignalJob& job, const Runtime& runtime);

}  // namespace cola::rnn
