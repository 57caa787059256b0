// The free and the taught phase of one sample, in the spiking engine and in the rate engine.
#pragma once

#include "slp/encoder.h"

namespace cola::COLA_ISA::slp {

constexpr double kTargetRate = 0.8;  // of the most that a neuron can fire
constexpr double kRelaxation = 0.5, kNudge = 0.5;
constexpr Index kTaughtSteps = 5;

// Spikes give a row of input currents for each step, and rates one for all.
inline Index current_steps(const NetworkJob& job) { return job.spiking ? job.encoding.steps : 1; }

// For Watch, which wants a rough count of arithmetic operations.
inline double sample_cost(const NetworkJob& job) {
  return double(job.encoding.steps) * double(job.output.weight.shape[0] + 100) * double(job.inputs.shape[1] + 100);
}

template <class Real>
Panel<Real> whole_layer(const NetworkJob& job) {
  const Index n = job.hidden.weight.shape[1];
  return {job.hidden.weight.at<Real>(), job.hidden.bias.at<Real>(), n, n};
}

// A padded copy of the output layer, with W2 in both layouts.
template <class Real>
struct OutputLayer {
  explicit OutputLayer(const Layer& layer)
      : hidden(layer.weight.shape[0]),
        outputs(layer.weight.shape[1]),
        forward(hidden, outputs),
        backward(outputs, hidden),
        bias(layer.bias.at<Real>(), layer.bias.at<Real>(outputs)) {
    for (Index j = 0; j < hidden; ++j) {
      for (Index k = 0; k < outputs; ++k) forward[j][k] = backward[k][j] = *layer.weight.at<Real>(j, k);
    }
  }

  // After an update of `backward`. Dale's law: even neurons excite, and odd ones inhibit.
  void project() {
    const Vec<Real> sign = (lane_index<Real>() & 1) ? splat(Real(-1)) : splat(Real(1));
    for (Index k = 0, n = hidden, stride = forward.stride(); k < outputs; ++k) {
      Real *from = backward[k], *to = forward[0] + k;
      for (Index j = 0; j < n; j += kLanes<Real>) store(from + j, sign * vmax(Vec<Real>{}, sign * load(from + j)));
      for (Index j = 0; j < n; ++j) to[j * stride] = from[j];
    }
  }

  void write(const Layer& layer) const {
    for (Index j = 0; j < hidden; ++j) std::copy_n(forward[j], outputs, layer.weight.at<Real>(j));
    std::copy(bias.begin(), bias.end(), layer.bias.at<Real>());
  }

  Index hidden, outputs;
  Rows<Real> forward, backward;  // [H, K] and [K, H]
  std::vector<Real> bias;
};

// Firing rates: padded rows of H and K.
template <class Real>
struct Rates {
  Real *hidden, *output;
};

// A layer of leaky integrate-and-fire neurons with threshold 1.
template <class Real>
class Population {
 public:
  // Even neurons are excitatory, and odd ones are if `mixed` is not set.
  Population(Index size, const Neuron& neuron, bool mixed)
      : size_(size), neuron_(neuron), mixed_(mixed), state_(3, size), fired_(1, size + kListSlack) {}

  void rest(Real* counts) {
    state_.clear();
    std::fill_n(counts, state_.stride(), Real());
    count_ = 0;
  }

  // `next` is a row that will soon be read.
  void step(const Real* drive, Real* counts, const Real* next) {
    const bool plain = !neuron_.synapse && !neuron_.conductance && !neuron_.refractory && !neuron_.reset_to_zero;
    plain ? step<true>(drive, counts, next) : step<false>(drive, counts, next);
  }

  // start + the rows of `weights` that belong to the neurons that fired last.
  const Real* project(const Rows<Real>& weights, const Real* start, Real* out) const {
    if (!count_) return start;
    const std::int32_t* fired = fired_[0];
    const Real* rows = weights[0];
    const Index n = weights.stride();
    const auto term = [=](Index k) COLA_LAMBDA { return Term<Real>{rows + fired[k] * n, 1}; };
    n == kLanes<Real> ? sum_vectors(out, start, count_, term) : sum_rows(out, start, n, count_, term);
    return out;
  }

 private:
  template <bool kPlain>
  void step(const Real* drive, Real* counts, const Real* next) {
    const Vec<Real> zero{}, one = splat(Real(1));
    const Real leak = Real(neuron_.leak), synapse = Real(neuron_.synapse), refractory = Real(neuron_.refractory);
    const Real pull = Real((1 - neuron_.leak) * neuron_.conductance);
    const Vec<Real> reversal = (lane_index<Real>() & int(mixed_)) ? one : 2 * one;
    const bool reset_to_zero = neuron_.reset_to_zero;
    Real *potentials = state_[0], *currents = state_[1], *waits = state_[2];
    std::int32_t* end = fired_[0];
    sweep<Real>(size_, [&](Index j, auto access) COLA_LAMBDA {
      Vec<Real> v = load(potentials + j), spike;
      prefetch(next, j);
      if constexpr (kPlain) {
        v = leak * v + load(drive + j);
        spike = v >= 1 ? one : zero;
        v -= spike;
      } else {
        const Vec<Real> current = synapse * load(currents + j) + (1 - synapse) * load(drive + j);
        const Vec<Real> wait = load(waits + j);
        v = wait > 0 ? v : leak * v - pull * (v - reversal) + current;
        spike = ((v >= 1) & (wait <= 0) & (lane_index<Real>() < Bits<Real>(access.count))) ? one : zero;
        v -= reset_to_zero ? spike * v : spike;
        store(currents + j, current), store(waits + j, vmax(wait - 1, spike * refractory));
      }
      store(potentials + j, v), store(counts + j, load(counts + j) + spike);
      end = append_lanes(end, spike, j);
    });
    count_ = end - fired_[0];
  }

  Index size_, count_ = 0;
  Neuron neuron_;
  bool mixed_;
  Rows<Real> state_;  // potential, synaptic current, refractory steps left
  Rows<std::int32_t> fired_;
};

// One thread's simulator. Both phases of a sample see the same input currents, which are padded rows of H.
template <class Real>
class Phases {
 public:
  Phases(const NetworkJob& job, const OutputLayer<Real>& w2)
      : encoder_(job.inputs.shape[1], job.encoding),
        job_(job),
        w_(w2),
        steps_(job.encoding.steps),
        hidden_row_(1, w_.hidden),
        output_rows_(2, w_.outputs),
        hidden_(w_.hidden, job.neuron, true),
        output_(w_.outputs, job.neuron, false) {}

  const Encoder& encoder() const { return encoder_; }

  // Forms the panel's columns of the currents. `position` is the sample's place in this call.
  void present(Index sample, Index position, const Panel<Real>& w1, Real* currents) {
    encoder_.read(job_.inputs, sample);
    if (job_.spiking) {
      encoder_.draw(position);
      return encoder_.currents(w1, hidden_row_[0], currents, hidden_row_.stride());
    }
    sum_rows(currents, (const Real*)w1.bias, w1.width, encoder_.slots(), [&](Index k) COLA_LAMBDA {
      return Term<Real>{w1.weight + encoder_.inputs()[k] * w1.stride, encoder_.values()[k]};
    });
  }

  // Also writes the job's results.
  void run_free(const Real* currents, Rates<Real> free, Index position) {
    if (job_.spiking) {
      std::copy_n(w_.bias.data(), w_.outputs, output_rows_[0]);
      simulate(currents, free);
    } else {
      std::fill_n(free.hidden, w_.hidden, Real()), std::fill_n(free.output, w_.outputs, Real());
      relax(currents, free, steps_, 0, 0);
    }
    for (Index k = 0; k < w_.outputs; ++k) *job_.scores.at<Real>(position, k) = score(free, k);
    if (job_.rates)
      std::copy_n(free.output, w_.outputs, std::copy_n(free.hidden, w_.hidden, job_.rates.at<Real>(position)));
  }

  void run_taught(const Real* currents, Index label, Rates<Real> free, Rates<Real> taught) {
    if (job_.spiking) {
      const Real target = Real(kTargetRate / (1 + job_.neuron.refractory));
      for (Index k = 0; k < w_.outputs; ++k) output_rows_[0][k] = w_.bias[k] + ((k == label) * target - free.output[k]);
      return simulate(currents, taught);
    }
    std::copy_n(free.hidden, w_.hidden, taught.hidden), std::copy_n(free.output, w_.outputs, taught.output);
    relax(currents, taught, kTaughtSteps, Real(kNudge), label);
  }

 private:
  // The mean input of output k. With spikes it only breaks ties, so it is squeezed to less than one spike.
  Real score(Rates<Real> free, Index k) const {
    const Real input = drive(free.hidden, k);
    return job_.spiking ? free.output[k] + input / (1 + std::abs(input)) / Real(2 * steps_) : input;
  }

  void simulate(const Real* currents, Rates<Real> rates) {
    hidden_.rest(rates.hidden), output_.rest(rates.output);
    for (Index t = 0; t < steps_; ++t) {
      const Real *now = currents + t * hidden_row_.stride(),
                 *soon = currents + std::min(t + 2, steps_ - 1) * hidden_row_.stride();
      hidden_.step(output_.project(w_.backward, now, hidden_row_[0]), rates.hidden, soon);
      output_.step(hidden_.project(w_.forward, output_rows_[0], output_rows_[1]), rates.output, rates.output);
    }
    const Real steps = Real(steps_);
    for (Index j = 0; j < w_.hidden; j += kLanes<Real>) store(rates.hidden + j, load(rates.hidden + j) / steps);
    for (Index k = 0; k < w_.outputs; k += kLanes<Real>) store(rates.output + k, load(rates.output + k) / steps);
  }

  Real drive(const Real* hidden, Index k) const {
    const Real* row = w_.backward[k];
    Vec<Real> sum{};
    for (Index j = 0; j < w_.hidden; j += kLanes<Real>) sum += load(hidden + j) * load(row + j);
    return sum_lanes(sum) + w_.bias[k];
  }

  void relax(const Real* currents, Rates<Real> rates, Index steps, Real nudge, Index label) {
    Real *h = rates.hidden, *o = rates.output, *input = hidden_row_[0];
    const Real rate = Real(kRelaxation);
    const Index n = hidden_row_.stride();
    for (Index t = 0; t < steps; ++t) {
      sum_rows(input, currents, n, w_.outputs, [&](Index k) COLA_LAMBDA { return Term<Real>{w_.backward[k], o[k]}; });
      for (Index j = 0; j < n; j += kLanes<Real>) {
        const Vec<Real> moved = load(h + j) + rate * (load(input + j) - load(h + j));
        store(h + j, vmin(splat(Real(1)), vmax(Vec<Real>{}, moved)));
      }
      for (Index k = 0; k < w_.outputs; ++k) {
        o[k] = std::clamp<Real>(o[k] + rate * (drive(h, k) - o[k] + nudge * ((k == label) - o[k])), 0, 1);
      }
    }
  }

  Encoder encoder_;
  const NetworkJob& job_;
  const OutputLayer<Real>& w_;
  Index steps_;
  Rows<Real> hidden_row_, output_rows_;  // output rows: bias plus teacher, and scratch
  Population<Real> hidden_, output_;
};

}  // namespace cola::COLA_ISA::slp
