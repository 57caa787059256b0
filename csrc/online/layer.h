// One thread's units of one layer: their state, their forward step and their part of the rule.
//
// A matrix here has a row for each row of the batch, in which the units' planes lie `pitch` apart.
#pragma once

#include "online/cell_step.h"
#include "online/layer_weights.h"
#include "online/step_size.h"

namespace cola::COLA_ISA {

template <class Real>
class Layer {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;

 public:
  const LayerSpec& spec;
  const Range units;
  const Index pitch;
  const bool trained;
  LayerWeights<Real> weights;
  Matrix<Real> down;  // this thread's term of the gradient of the layer's inputs; the others read it

  Layer(Workspace& space, const ModelCall& call, Index index, const StepKernel<Real>& kernel, Range own,
        bool passes_down)
      : spec(call.design.layers[index]),
        units(own),
        pitch(round_up(own.size(), lanes)),
        trained(call.learning() && call.model.layer_lr_ratios[index] > 0),
        weights(space, call, index, own, trained, passes_down),
        call_(call),
        cell_(spec.cell),
        kernel_(kernel),
        index_(index),
        width_(cell_.outputs * pitch),
        taught_(trained || passes_down),
        one_gain_(kernel.steady_gain && cell_.gates * cell_.outputs == 1 && !cell_.separate_sums) {
    const Index B = call.batch.B;
    for (Matrix<Real>* m : {&h_[0], &h_[1], &now_.s, &now_.delta, &now_.slope, &prev_.s, &prev_.delta, &prev_.slope}) {
      *m = space.matrix<Real>(B, width_);
    }
    state_ = space.matrix<Real>(B, cell_.state * pitch);
    constants_ = space.matrix<Real>(cell_.constants.size() + kernel.derived, pitch);
    if (!taught_) return;
    stats_ = space.matrix<Real>(kStatSignal + cell_.gates, width_);
    power_ = space.matrix<Real>(cell_.gates, pitch);
    gains_ = space.matrix<Real>(kernel.steady_gain ? 1 : B, (cell_.separate_sums ? 2 : 1) * cell_.gates * width_);
    if (kernel.steady_gain) gains_.stride = 0;
    if (passes_down) down = space.matrix<Real>(B, spec.inputs + lanes);
  }

  // The output of step t, which the other threads read. The start counts as step -1.
  Matrix<Real> h(Index t) const { return h_[t & 1]; }

  // Where the gradient by h goes before teach.
  Matrix<Real> g() const { return now_.s; }

  // Calls each(column here, column in the whole layer) for the first unit of each of `planes` planes.
  template <class Each>
  COLA_INLINE void for_planes(int planes, Each each) const {
    for (int plane = 0; plane < planes; ++plane) each(plane * pitch, plane * spec.units + units.first);
  }

  void start(Feed<Real>& feed) {
    weights.copy_in();
    if (!read_constants()) feed.refuse();
    if (taught_) {
      for_stats([&](Real* own, const Real* stored) { copy_in(stored, units.size(), own); });
      Real* mu = stats_[kStatMu];
      for (Index i = 0; i < width_; i += lanes) store(mu + i, clip(load(mu + i), call_.model.settings.mu_max));
    }
    for (Index b = 0; b < feed.live; ++b) {
      for_state(-1, b, [&](Index plane, Real* own, Index column) {
        feed.read_state(index_, plane, b, column, units.size(), own);
      });
      if (down.data) fill_padded(down[b], spec.inputs + lanes, Real(0));
    }
  }

  // Writes row b's state after its last step, t - 1, into [planes, width].
  void store_state(const Feed<Real>& feed, Index b, Matrix<Real> state) {
    const auto fill = [&](Real* to, Real value) {
      write_out(to, units.size(), [&](Index) COLA_LAMBDA { return splat(value); });
    };
    const bool keeps_signal = feed.scored[b] && (trained || feed.t == 0);
    for_state(feed.t - 1, b, [&](Index plane, const Real* own, Index column) {
      if (plane >= kStateS && plane <= kStateSlope && !keeps_signal) return fill(state[plane] + column, 0);
      copy_out(own, units.size(), state[plane] + column);
    });
    for_planes(cell_.outputs, [&](Index, Index column) {
      fill(state[kStateScored] + column, feed.scored[b]);
      fill(state[kStateR] + column, 0);
    });
  }

  // After weights.fill_z.
  void forward(const Feed<Real>& feed) {
    PanelStep<Real> step;
    step.rows = feed.live;
    step.pitch = pitch;
    step.fresh = feed.fresh;
    step.h_before = h(feed.t - 1);
    step.h = h(feed.t);
    step.state = state_;
    step.constants = constants_;
    step.learning = taught_ && feed.scored_count;
    step.slope = now_.slope;
    step.gains = gains_;
    weights.form_sums(feed, step.h, [&](Range panel, Matrix<Real> x, Matrix<Real> recurrent) {
      step.units = panel;
      step.x = x;
      step.recurrent = recurrent;
      kernel_.step(step, kernel_.options);
    });
  }

  void record(const Feed<Real>& feed) const {
    const Results& results = call_.results;
    for (Index b = 0; b < feed.live; ++b) {
      const auto row = [&](const Array& array) { return array.at<Real>(index_, feed.t, feed.order[b]); };
      for_planes(cell_.outputs, [&](Index own, Index column) {
        copy_out(h(feed.t)[b] + own, units.size(), row(results.hidden) + column);
      });
      if (results.potentials && cell_.has_potential)
        copy_out(state_[b], units.size(), row(results.potentials) + units.first);
    }
  }

  // From g to delta, the statistics, and the gradient of the inputs.
  void teach(const Feed<Real>& feed) {
    if (cell_.rate_penalty) add_rate_penalty(feed);
    const Index live = feed.live;
    const Real* per_w = feed.per_w;
    const bool one_gain = one_gain_, tracks = trained && !cell_.stateless();
    // Local copies, which the stores below cannot alias.
    const Signal<Real> all_now = now_, prev = prev_;
    const Matrix<Real> stats = stats_;
    const Settings settings = call_.model.settings;
    for (Index i = 0, end = width_; i < end; i += lanes) {
      const Signal<Real> now = all_now.column(i);
      const V mu = load(stats[kStatMu] + i);
      V power{};
      for (Index b = 0; b < live; ++b) {
        const V slope = load(now.slope[b]), s = slope * load(now.s[b]), delta = teaching_signal(s, slope, mu);
        store(now.s[b], s);
        store(now.delta[b], delta);
        power += (delta * per_w[b]) * (delta * per_w[b]);
      }
      if (one_gain) store(power_[0] + i, power * load(gains_[0] + i) * load(gains_[0] + i));
      if (tracks) track_loop_gain(stats.from(0, i), now, prev.column(i), feed.paired, feed.paired_count, settings);
    }
    if (one_gain && !down.data) return;

    for_sums([&](Index i, int gate) COLA_LAMBDA {
      const Matrix<Real> d = write_signal(i, gate, false, splat(Real(1)), live);
      if (one_gain) return;
      V power{};
      for (Index b = 0; b < live; ++b) power += (load(d[b]) * per_w[b]) * (load(d[b]) * per_w[b]);
      store(power_[gate] + i, power);
    });
    if (down.data) weights.pass_down(live, down);
  }

  void update(const Feed<Real>& feed, const StepSize& sizes, double pre_power) {
    const double ratio = call_.model.layer_lr_ratios[index_];
    weights.decay(1 - call_.model.settings.weight_decay * ratio * sizes.rate());
    const UnitSteps<Real> steps = sizes.units<Real>(index_, pre_power, -ratio / weights.scale);
    const Index live = feed.live;
    if (one_gain_) {
      const Matrix<Real> change = weights.change(false), delta = now_.delta;
      Real* norm = stats_[kStatSignal];
      const Real *gain = gains_[0], *power = power_[0];
      for (Index i = 0, end = pitch; i < end; i += lanes) {
        const V factor = load(gain + i) * steps(norm + i, load(power + i));
        for (Index b = 0; b < live; ++b) store(change[b] + i, factor * load(delta[b] + i));
      }
    } else {
      for_sums([&](Index i, int gate) COLA_LAMBDA {
        const V step = steps(stats_[kStatSignal + gate] + i, load(power_[gate] + i));
        write_signal(i, gate, false, step, live);
        if (cell_.separate_sums) write_signal(i, gate, true, step, live);
      });
    }
    weights.update(feed);
    std::swap(now_, prev_);
  }

  bool diverged() {
    Peak<Real> stats;
    for_stats([&](const Real* own, const Real*) { stats.see(own, units.size()); });
    return !weights.within_limit() || !stats.within(std::numeric_limits<Real>::max());
  }

  void store_model() {
    weights.copy_out();
    for_stats([&](const Real* own, Real* stored) { copy_out(own, units.size(), stored); });
  }

 private:
  // Calls each(here, in the model) for every run of these units' statistics.
  template <class Each>
  void for_stats(Each each) const {
    const Design& design = call_.design;
    Real* stored = call_.model.at<Real>(design.stats) + index_ * design.stat_rows * design.width;
    for (Index row = 0; row < kStatSignal + cell_.gates; ++row) {
      for_planes(row < kStatSignal ? cell_.outputs : 1,
                 [&](Index own, Index column) { each(stats_[row] + own, stored + row * design.width + column); });
    }
  }

  // Calls each(plane of the state, here, column in the state) for what row b carries after step t.
  template <class Each>
  void for_state(Index t, Index b, Each each) const {
    for_planes(cell_.outputs, [&](Index own, Index column) {
      each(kStateH, h(t)[b] + own, column);
      each(kStateS, prev_.s[b] + own, column);
      each(kStateDelta, prev_.delta[b] + own, column);
      each(kStateSlope, prev_.slope[b] + own, column);
    });
    for (int plane = 0; plane < cell_.state; ++plane)
      each(kStatePrivate + plane, state_[b] + plane * pitch, units.first);
  }

  template <class Each>
  COLA_INLINE void for_sums(Each each) const {
    for (int gate = 0; gate < cell_.gates; ++gate) {
      for (Index i = 0; i < pitch; i += lanes) each(i, gate);
    }
  }

  // False if one is out of its range.
  bool read_constants() {
    const Design& design = call_.design;
    const Index count = cell_.constants.size(), size = units.size();
    Bits<Real> outside = 0;
    for (Index c = 0; c < count; ++c) {
      const Real* stored =
          call_.model.at<Real>(design.neurons) + (index_ * design.constant_rows + c) * design.width + units.first;
      const Real low = cell_.constants[c].low, high = cell_.constants[c].high;
      for (Index i = 0; i < size; ++i) outside |= !((stored[i] >= low) & (stored[i] <= high));
      copy_in(stored, size, constants_[c]);
    }
    for (Index i = 0; kernel_.derived && i < pitch; ++i) {
      double p[kMostConstants] = {};
      for (Index c = 0; c < count; ++c) p[c] = constants_[c][i];
      if (i < size) kernel_.derive(p);
      for (Index c = count; c < count + kernel_.derived; ++c) constants_[c][i] = p[c];
    }
    return !outside;
  }

  void add_rate_penalty(const Feed<Real>& feed) {
    for (Index i = 0; i < width_; i += lanes) {
      V sum{};
      for (Index b = 0; b < feed.live; ++b) sum += feed.scored[b] ? load(h(feed.t)[b] + i) : V{};
      const V pull = Real(cell_.rate_penalty) * (sum / Real(feed.scored_count) - Real(cell_.target_rate));
      for (Index b = 0; b < feed.live; ++b) store(g()[b] + i, load(g()[b] + i) + feed.w[b] * pull);
    }
  }

  // Writes `step` times the gradient of one vector of sums into the weights' next change, and returns that column.
  COLA_INLINE Matrix<Real> write_signal(Index i, int gate, bool recurrent, V step, Index live) const {
    const Matrix<Real> d = weights.change(recurrent).from(0, i * cell_.gates + gate * lanes);
    for (int output = 0; output < cell_.outputs; ++output) {
      const Matrix<Real> gain =
          gains_.from(0, gain_plane(cell_.gates, cell_.outputs, recurrent, gate, output) * pitch + i);
      const Matrix<Real> delta = now_.delta.from(0, output * pitch + i);
      if (output == 0) {
        for (Index b = 0; b < live; ++b) store(d[b], load(gain[b]) * step * load(delta[b]));
      } else {
        for (Index b = 0; b < live; ++b) store(d[b], load(d[b]) + load(gain[b]) * step * load(delta[b]));
      }
    }
    return d;
  }

  const ModelCall& call_;
  const CellSpec& cell_;
  const StepKernel<Real>& kernel_;
  const Index index_, width_;
  const bool taught_;    // a gradient reaches it
  const bool one_gain_;  // one number per unit turns delta into the gradient of its sum
  Matrix<Real> h_[2], state_, constants_, stats_, gains_;
  Signal<Real> now_, prev_;
  Matrix<Real> power_;  // per gate and unit, the sum of (d / w)^2 over this step's rows
};

}  // namespace cola::COLA_ISA
