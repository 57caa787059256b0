// One thread's units of one recurrent layer: their state, their forward step and their part of the rule.
#pragma once

#include "online/cells.h"
#include "online/step_size.h"
#include "online/synapses.h"

namespace cola::COLA_ISA {

template <class Real>
class Layer {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;

 public:
  const Range units;
  Synapses<Real> synapses;
  Matrix<Real> down;  // this thread's term of the gradient of the layer's input; the others read it

  Layer(Workspace& space, const Design& design, const Batch& batch, Index index, Range own, bool passes_down)
      : units(own), synapses(space, design, batch, index, own, passes_down), design_(design), index_(index) {
    const auto per_row = [&] { return space.matrix<Real>(batch.B, units.size()); };
    h_[0] = per_row(), h_[1] = per_row();
    now_ = {per_row(), per_row(), per_row()}, prev_ = {per_row(), per_row(), per_row()};
    stats_ = space.matrix<Real>(kStatRows, units.size());
    power_ = space.take<Real>(units.size());
    if (design.spiking()) v_ = per_row(), w_ = per_row(), neurons_ = space.matrix<Real>(kNeuronRows, units.size());
    if (passes_down) down = space.matrix<Real>(batch.B, design.fan_in(index));
  }

  // The output of step t, which the other threads read. The start counts as step -1.
  Matrix<Real> h(Index t) const { return h_[t & 1]; }

  // Where the gradient with respect to h goes before teach.
  Matrix<Real> g() const { return now_.s; }

  void load_from(const Model& model, Feed<Real>& feed) {
    synapses.load_from(static_cast<Real*>(model.weights[index_]));
    for (Index row = 0; row < kStatRows; ++row)
      copy_in(own_part(model.stats, kStatRows, row), units.size(), stats_[row]);
    for (Index row = 0; design_.spiking() && row < kNeuronRows; ++row) {
      copy_in(own_part(model.neurons, kNeuronRows, row), units.size(), neurons_[row]);
    }
    for (Index b = 0; b < feed.live; ++b) {
      for_state(
          -1, [&](StateRow row, Matrix<Real> m) { feed.read_state(index_, row, b, units.first, units.size(), m[b]); });
      if (down.data) fill_padded(down[b], design_.fan_in(index_), Real(0));
    }
  }

  // Writes row b's state after its last step, t - 1, into [StateRow, H].
  void store_state(const Feed<Real>& feed, Index b, Matrix<Real> state) {
    const auto fill = [&](StateRow row, Real value) {
      write_out(state[row] + units.first, units.size(), [&](Index) COLA_LAMBDA { return splat(value); });
    };
    for_state(feed.t - 1, [&](StateRow row, Matrix<Real> m) {
      const bool signal = row >= kStateS && row <= kStateSlope;
      signal && !feed.scored[b] ? fill(row, 0) : copy_out(m[b], units.size(), state[row] + units.first);
    });
    fill(kStateScored, feed.scored[b]);
    fill(kStateR, 0);
  }

  // z is the matrix that synapses.next_z gave, filled in.
  void forward(const Feed<Real>& feed, Matrix<Real> z, Real scale) {
    const Matrix<Real> x = h(feed.t);
    synapses.forward(feed, x, scale, [&](Index first, Index width) {
      design_.spiking() ? fire(feed, z, first, first + width) : squash(x, feed.live, first, first + width);
    });
  }

  void record(const Feed<Real>& feed, const Results& results) const {
    for (Index b = 0; b < feed.live; ++b) {
      const auto place = [&](const Array& array) { return array.at<Real>(index_, feed.t, feed.order[b], units.first); };
      copy_out(h(feed.t)[b], units.size(), place(results.hidden));
      if (results.potentials) copy_out(v_[b], units.size(), place(results.potentials));
    }
  }

  // From g to delta, and the statistics.
  void teach(const Feed<Real>& feed, const Settings& settings) {
    const Index live = feed.live;
    const Real* per_w = feed.per_w;
    for (Index i = 0; i < units.size(); i += lanes) {
      const Signal<Real> now = now_.column(i);
      const V mu = load(stats_[kStatMu] + i);
      V power{};
      for (Index b = 0; b < live; ++b) {
        const V slope = load(now.slope[b]), s = slope * load(now.s[b]), delta = teaching_signal(s, slope, mu);
        store(now.s[b], s), store(now.delta[b], delta);
        power += (delta * per_w[b]) * (delta * per_w[b]);
      }
      store(power_ + i, power * c(i) * c(i));
      track_loop_gain(stats_.from(0, i), now, prev_.column(i), feed.paired, feed.paired_count, settings);
    }
  }

  void pass_down(Index live) {
    const Matrix<Real> d = synapses.next_change();
    for (Index i = 0; i < units.size(); i += lanes) scaled_delta(i, c(i), live, d);
    synapses.pass_down(d, live, down);
  }

  // `steps` carries the update's sign and undoes the weights' scale.
  void update(const Feed<Real>& feed, const UnitSteps<Real>& steps) {
    const Matrix<Real> change = synapses.next_change();
    for (Index i = 0; i < units.size(); i += lanes) {
      scaled_delta(i, c(i) * steps(stats_[kStatSignal] + i, load(power_ + i)), feed.live, change);
    }
    synapses.update(feed);
    std::swap(now_, prev_);
  }

  void finish(Peak<Real>& weights, Peak<Real>& stats) {
    synapses.finish(weights);
    for (Index row = 0; row < kStatRows; ++row) stats.see(stats_[row], units.size());
  }

  void store_to(const Model& model, Real decay) {
    synapses.store_to(static_cast<Real*>(model.weights[index_]), decay);
    for (Index row = 0; row < kStatRows; ++row)
      copy_out(stats_[row], units.size(), own_part(model.stats, kStatRows, row));
  }

 private:
  // These units' part of one row of an array [L, rows, H].
  Real* own_part(const void* array, Index rows, Index row) const {
    return static_cast<Real*>(const_cast<void*>(array)) + (index_ * rows + row) * design_.H + units.first;
  }

  template <class Each>
  void for_state(Index t, Each each) {
    each(kStateH, h(t)), each(kStateS, prev_.s), each(kStateDelta, prev_.delta), each(kStateSlope, prev_.slope);
    if (design_.spiking()) each(kStateV, v_);
    if (design_.cell == Cell::radlif) each(kStateW, w_);
  }

  // d = c delta is the gradient with respect to the summed input.
  COLA_INLINE V c(Index i) const { return design_.spiking() ? 1 - load(neurons_[0] + i) : splat(Real(1)); }

  COLA_INLINE void scaled_delta(Index i, V factor, Index live, Matrix<Real> to) const {
    const Matrix<Real> delta = now_.delta;
    for (Index b = 0; b < live; ++b) store(to[b] + i, factor * load(delta[b] + i));
  }

  void squash(Matrix<Real> x, Index live, Index first, Index end) const {
    const Matrix<Real> slopes = now_.slope;
    for (Index b = 0; b < live; ++b) {
      for (Index i = first; i < end; i += lanes) {
        const auto [h, slope] = tanh_cell(load(x[b] + i));
        store(x[b] + i, h), store(slopes[b] + i, slope);
      }
    }
  }

  // Past the last unit, z holds inputs. The constants are 0 there, so those lanes stay at 0.
  void fire(const Feed<Real>& feed, Matrix<Real> z, Index first, Index end) const {
    const Matrix<Real> x = h(feed.t), h_prev = z.from(0, units.first), slopes = now_.slope, vs = v_, ws = w_;
    const bool adapts = design_.cell == Cell::radlif;
    for (Index i = first; i < end; i += lanes) {
      const Neurons<V> neurons{load(neurons_[0] + i), load(neurons_[1] + i), load(neurons_[2] + i),
                               load(neurons_[3] + i)};
      for (Index b = 0; b < feed.live; ++b) {
        V v = feed.fresh[b] ? V{} : load(vs[b] + i), w = feed.fresh[b] || !adapts ? V{} : load(ws[b] + i);
        const auto [spikes, slope] = lif_cell(load(x[b] + i), load(h_prev[b] + i), v, w, neurons);
        store(x[b] + i, spikes), store(slopes[b] + i, slope), store(vs[b] + i, v);
        if (adapts) store(ws[b] + i, w);
      }
    }
  }

  const Design& design_;
  Index index_;
  Matrix<Real> h_[2], v_, w_, stats_, neurons_;
  Signal<Real> now_, prev_;
  Real* power_;  // per unit, the sum of (d / w)^2 over this step's rows
};

}  // namespace cola::COLA_ISA
