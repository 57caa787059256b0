// One call of an online net. cola_kernels/spec/design.py and spec/online.py describe it; the names here are the same.
#pragma once

#include <vector>

#include "cells/spec.h"
#include "common/array.h"
#include "common/isa.h"
#include "common/team.h"
#include "losses/spec.h"

namespace cola {

enum Fault { kOk, kBadInput, kDiverged };
enum StateRow { kStateH, kStateR, kStateS, kStateDelta, kStateSlope, kStateScored, kStatePrivate };
enum StatRow { kStatS, kStatQ, kStatAlpha, kStatSAC, kStatSAA, kStatMu, kStatSignal };
enum NormEntry { kNormMass, kNormError, kNormReadout, kNormAge, kNormWaited, kNormPre };
enum class Update { normalized, sgd, adam };
enum class CreditRule { cola, bptt, eprop };

// A tensor's place in the model's list.
using Slot = int;
constexpr Slot kAbsent = -1;

struct TensorSpec {
  std::string name;
  std::vector<Index> shape;
  Index size;
  bool learnt;
};

// A weight, and the tensors that go with it.
struct WeightSlots {
  Slot weight, lead, moments;
};

struct LayerSpec {
  CellSpec cell;
  Index inputs, units, centred_rows, trace_planes;
  bool tokens, learns_constants;
  WeightSlots slots;
  Slot centre;

  Index outputs() const { return cell.outputs * units; }
  Index recurrent_rows() const { return cell.recurrent ? outputs() : 0; }
  Index weight_rows() const { return recurrent_rows() + inputs + 1; }
  Index weight_columns() const { return cell.gates * units; }
};

struct Design {
  std::vector<LayerSpec> layers;
  Index D, K, L, output_size;
  Index width, planes, trace_planes;  // of a state
  Index stat_rows, constant_rows;     // per layer, in `stats` and `neurons`
  bool tokens, ramp, last_step_only;
  LossSpec loss;
  Update update;
  CreditRule rule;
  Index window;
  std::vector<TensorSpec> tensors;
  WeightSlots readout;
  Slot stats, norms, neurons, neurons_moments;

  bool averaged() const { return readout.lead != kAbsent; }
  Index state_planes(bool learning) const { return planes + (learning ? trace_planes : 0); }
};

struct Settings {
  double lr, weight_decay, readout_lr_ratio, readout_decay, rho_alpha, rho_mu, alpha_max, mu_max;
};

struct Model {
  void* const* tensors;  // dense arrays of the job's type, as listed in the design
  const double* layer_lr_ratios;
  Settings settings;

  template <class Real>
  Real* at(Slot slot) const {
    return slot == kAbsent ? nullptr : static_cast<Real*>(tensors[slot]);
  }
};

// In a Job, every array leads with the models' axis. Indexing gives one model's.
struct Batch {
  Array inputs, state, lengths, resets, targets, step_weights, schedule;
  bool per_sequence;
  Index T, B;

  Batch operator[](Index m) const {
    return {inputs[m], state[m], lengths[m], resets[m], targets[m], step_weights[m], schedule[m], per_sequence, T, B};
  }
};

struct Results {
  Array state, outputs, loss, input_grad, hidden, potentials;

  Results operator[](Index m) const { return {state[m], outputs[m], loss[m], input_grad[m], hidden[m], potentials[m]}; }
};

struct Job {
  const Design& design;
  Type type;
  std::vector<Model> models;
  Batch batch;
  Results results;
};

// One model's part of a job.
struct ModelCall {
  const Design& design;
  Model model;
  Batch batch;
  Results results;

  bool learning() const { return bool(batch.targets); }
};

// The step engine: COLA, and inference under any rule. Fills in one fault per model. If there is any, or `watch` has
// stopped the call, no model is changed.
template <Isa>
void run_online(const Job& job, const Runtime& runtime, Watch& watch, Fault* faults);

}  // namespace cola
