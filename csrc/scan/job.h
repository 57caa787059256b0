// One call of a layer with fixed weights, or of the bare rule. cola_kernels/spec/scan.py describes the tensors; the
// names here are the same.
#pragma once

#include "online/job.h"
#include "scan/steps.h"

namespace cola::scan {

constexpr int kGainRows = kStatSignal, kMostStates = 3;
enum PrevRow { kPrevS, kPrevDelta, kPrevSlope, kPrevScored, kPrevRows };

struct Weights {
  Array w_xh, w_hh, b_xh, b_hh, constants;
};

// All arrays have the layer's type. Only the inputs and the outputs' gradient may be other than contiguous.
struct Layer {
  const CellSpec* cell;
  Type type;
  Index T, B, D, U;
  int directions;
  std::vector<Index> starts;
  Array inputs, state[kMostStates], traces;
  Weights weights[2];

  Index N() const { return starts[T]; }
  Index H() const { return cell->outputs * U; }
  Index Z() const { return (cell->recurrent ? H() : 0) + D + 1; }
};

struct Results {
  Array outputs, state[kMostStates], saved, traces;
};

struct Cola {
  Array stats, prev;  // without `stats`, the gradient is exact
  Settings settings;
  bool track;
};

struct Backward {
  Array g, g_state[kMostStates];
  Cola cola;
  Array input_grad, state_grad[kMostStates];
  Weights weight_grads[2];
};

struct SignalJob {
  Type type;
  Index B, H;
  Array s, slope, stats, prev, scored, delta, now;
  Settings settings;
};

// How many numbers the forward pass saves for each unit and step. Throws if there is no such cell.
template <Isa>
int saved_planes(const CellSpec& cell);

template <Isa>
void forward(const Layer& layer, const Results& results, const Runtime& runtime, Watch& watch);

// Leaves the statistics as they were if `watch` has stopped the call.
template <Isa>
void backward(const Layer& layer, const Results& results, const Backward& job, const Runtime& runtime, Watch& watch);

template <Isa>
void signal(const SignalJob& job, const Runtime& runtime);

}  // namespace cola::scan
