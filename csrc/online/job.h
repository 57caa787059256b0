// One call of the online layer. cola_kernels/job.py describes the tensors; the names here are the same.
#pragma once

#include <vector>

#include "common/array.h"
#include "common/isa.h"
#include "common/team.h"

namespace cola {

enum class Cell { tanh, rlif, radlif };
enum Fault { kOk, kBadInput, kDiverged };
enum StateRow { kStateH, kStateR, kStateS, kStateDelta, kStateSlope, kStateScored, kStateV, kStateW };
enum StatRow { kStatS, kStatQ, kStatAlpha, kStatSAC, kStatSAA, kStatMu, kStatSignal, kStatRows };
enum NormEntry { kNormMass, kNormError, kNormReadout, kNormPre };

constexpr double kLimit = 1e12;
constexpr Index kNoClass = -100;
constexpr int kNeuronRows = 4;

struct Design {
  Cell cell;
  Index D, H, K, L;
  bool tokens, classes, normalized;

  bool spiking() const { return cell != Cell::tanh; }
  Index state_rows() const { return kStateV + int(cell); }
  Index fan_in(Index layer) const { return layer ? H : D; }
  // Of the layers' weights, then of the readout.
  Index weight_rows(Index i) const { return i < L ? H + fan_in(i) + 1 : K; }
  Index weight_columns(Index i) const { return i < L ? H : H + 1; }
};

struct Settings {
  double lr, weight_decay, readout_lr_ratio, readout_decay, rho_alpha, rho_mu, alpha_max, mu_max;
};

// Dense arrays of the job's type.
struct Model {
  void* const* weights;
  void *stats, *norms;
  const void* neurons;
  Settings settings;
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
  Design design;
  Type type;
  std::vector<Model> models;
  Batch batch;
  Results results;
};

// Fills in one fault per model. If there is any, or `watch` has stopped the call, no model is changed.
template <Isa>
void run_online(const Job& job, const Runtime& runtime, Watch& watch, Fault* faults);

}  // namespace cola
