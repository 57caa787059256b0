// One part's units of one layer of a net that learns a window at a time.
#pragma once

#include <optional>

#include "scan/backward.h"
#include "scan/forward.h"
#include "scan/traces.h"
#include "window/constants.h"
#include "window/parameter.h"
#include "window/window.h"

namespace cola::COLA_ISA::scan {

// What the parts of one layer share.
template <class Real>
struct SharedLayer {
  const Shape<Real> shape;
  const bool passes_down;               // the gradient by its inputs is needed
  const Matrix<Real> h;                 // packed
  Matrix<Real> by_inputs;               // packed
  Matrix<Real> planes[2][kMostPlanes];  // the state at a window's start and at its end, in turns
  Partials<Real> fed_back, input_terms;

  SharedLayer(Workspace& space, const Shape<Real>& shape, bool passes_down, int parts, Index B, Index most_rows)
      : shape(shape), passes_down(passes_down), h(space.matrix<Real>(most_rows, shape.H())) {
    for (int n = 0; n < 2 * shape.cell.planes(); ++n) planes[n % 2][n / 2] = space.matrix<Real>(B, shape.U);
    if (parts > 1 && shape.cell.recurrent) fed_back = Partials<Real>(space, parts, B, shape.U);
    if (!passes_down) return;
    by_inputs = space.matrix<Real>(most_rows, shape.D);
    input_terms = Partials<Real>(space, parts, Gradients<Real>::capacity(most_rows), shape.D);
  }
};

template <class Real>
class WindowLayer {
 public:
  Slice<Real> slice;

  // `g` is where the gradient by this part's outputs will be.
  WindowLayer(Workspace& space, const ModelCall& call, Index index, const SharedLayer<Real>& shared,
              Window<Real>& window, int part, Range units, Matrix<Real> inputs, const Incoming<Real>& g)
      : slice(space, shared.shape, window.steps, {0, call.batch.B}, units, window.most_rows),
        call_(call),
        index_(index),
        shared_(shared),
        window_(window),
        g_(g),
        weight_(space, call, call.design.layers[index].slots, slice.gates, call.model.layer_lr_ratios[index]),
        constants_(space, call, index, slice),
        forward_(space, slice, Operand<Real>(weight_.value.rows(input_rows())),
                 Operand<Real>(weight_.value.rows({0, slice.recurrent_rows()}))),
        row_(space.take<Real>(slice.pitch)) {
    slice.inputs = Sequence<Real>::packed(inputs);
    slice.token = window.token;
    slice.h = shared.h;
    take_planes(0);
    if (!weight_.learns() && !shared.passes_down) return;

    slice.tape = space.matrix<Real>(window.most_rows, slice.tape_planes() * slice.pitch);
    slice.tape_pitch = slice.pitch;
    if (slice.cell.recurrent && window.most_steps > 1) flipped_hh_ = Panels<Real>(space, slice.gates.used(), slice.U);
    if (shared.passes_down) flipped_xh_ = Panels<Real>(space, slice.gates.used(), slice.D);
    const InputGradient<Real> by_inputs{shared.by_inputs, false, Operand<Real>(flipped_xh_), shared.input_terms};
    const Gradients<Real> gradients(space, slice, {weight_.gradient, constants_.gradient}, by_inputs, part);
    backward_.emplace(space, slice, gradients, g, Operand<Real>(flipped_hh_), shared.fed_back, false);
    if (!weight_.learns() || !trace_planes()) return;

    traces_.emplace(space, slice, window.most_steps, gradients.sums);
    if (call.batch.T > window.most_steps) kept_traces_ = space.take<Real>(call.batch.B * trace_planes() * slice.pitch);
  }

  ForwardScan<Real>& forward() { return forward_; }
  BackwardScan<Real>& backward() { return *backward_; }
  bool has_backward() const { return bool(backward_); }

  void copy_in() {
    weight_.copy_in();
    read_bias();
    if (!constants_.copy_in()) window_.feed.refuse();
    for (Index b = 0; b < call_.batch.B; ++b) read_state(b);
    for (Index entry = 0; !traces_ && entry < trace_planes(); ++entry) {  // a frozen layer keeps no traces
      copy_rows_out(slice.zeros(), call_.batch.B, slice.units, result_plane(call_.design.planes + entry));
    }
  }

  // A stateless top layer leaves out the steps that nobody reads.
  Range steps() const {
    const bool skips = index_ + 1 == call_.design.L && slice.cell.stateless();
    return {skips ? window_.first_read : 0, window_.steps.T};
  }

  // Writes the state of the rows that have ended.
  void retire_rows() const {
    const Range rows = window_.ending();
    const int outputs = slice.cell.outputs;
    for (int n = 0; n < slice.cell.planes(); ++n) {
      const Matrix<Real> to = n < outputs ? result_plane(kStateH).from(0, n * slice.U)  //
                                          : result_plane(kStatePrivate + n - outputs);
      for (Index b = rows.first; b < rows.end; ++b) {
        COLA_ISA::copy_out(slice.last[n][b] + slice.first_unit(), slice.units, to[window_.feed.order[b]]);
      }
    }
  }

  // The layer above has left the gradient from its step `first_given` on.
  void start_backward(Index first_given) {
    if (std::exchange(flips_are_stale_, false)) {
      if (flipped_hh_.data) flipped_hh_.read_flipped(weight_.value.rows({0, slice.U}));
      if (flipped_xh_.data) flipped_xh_.read_flipped(weight_.value.rows(input_rows()));
    }
    for (int n = 0; n < slice.cell.outputs; ++n) {
      const Matrix<Real> g{g_.g.data + n * g_.plane, g_.g.row};
      const Index first = window_.rows_before(steps().first);
      copy_rows_out(slice.zeros(), window_.rows_before(first_given) - first, slice.units, g.from(first));
      if (slice.cell.rate_penalty) add_rate_penalty(shared_.h.from(0, n * slice.U + slice.first_unit()), g);
    }
    clear_rows(backward_->carry, window_.steps.live(0), slice.cell.planes() * slice.pitch);
    backward_->start(steps());
  }

  // With `credit`, which needs the backward pass, they first add to the gradient.
  void move_traces(bool credit, Watch& watch) {
    if (!traces_) return;
    const Index entries = trace_planes() / slice.cell.traced.size();
    const TraceView<Real> kept{kept_traces_, trace_planes() * slice.pitch, entries * slice.pitch, slice.pitch};
    const TraceView<Real> from = window_.is_first() ? given_traces() : kept;
    const TraceView<Real> to = window_.is_last() ? traces_in(call_.results.state) : kept;
    const Index rows = window_.is_first() || window_.is_last() ? call_.batch.B : window_.steps.live(0);
    for (Index b = 0; b < rows && watch.go_on(traces_->operations_per_row(window_.steps.T)); ++b) {
      const Index steps = window_.steps_of(b);
      traces_->run(b, steps, from, to, credit && steps ? backward_->carry[b] : nullptr);
    }
    if (window_.is_first() && !traces_->peak.within(std::numeric_limits<Real>::max())) window_.feed.refuse();
  }

  // Returns the gradient's squared norm.
  double finish_gradient() const {
    if (weight_.learns() && slice.cell.recurrent && !slice.cell.self_connections) {
      weight_.gradient.for_vectors(slice.gates, [&](Index, Range given, Matrix<Real> own) {
        for (Index i = given.first; i < std::min(given.end, slice.U); ++i) own[i][i - given.first] = 0;
      });
    }
    return weight_.gradient_power() + constants_.finish_gradient();
  }

  void update(const Optimizer<Real>& optimizer, Real share) {
    if (!weight_.learns()) return;
    weight_.update(optimizer, share);
    constants_.update(optimizer);
    read_bias();
    flips_are_stale_ = true;
  }

  void next_window() { take_planes(1 - turn_); }

  bool is_sound() const { return weight_.is_sound() && constants_.is_sound(); }

  void copy_out() const {
    weight_.copy_out();
    constants_.copy_out();
  }

 private:
  Range input_rows() const { return {slice.recurrent_rows(), slice.Z() - 1}; }
  Index trace_planes() const { return call_.design.trace_planes ? call_.design.layers[index_].trace_planes : 0; }

  void take_planes(int turn) {
    turn_ = turn;
    std::copy_n(shared_.planes[turn], kMostPlanes, slice.first);
    std::copy_n(shared_.planes[1 - turn], kMostPlanes, slice.last);
  }

  void read_bias() const {
    weight_.value.rows({slice.Z() - 1, slice.Z()}).for_panels([&](Index first, Matrix<Real> panel) {
      copy_rows_in(panel, 1, panel.stride, {slice.bias + first, 0});
    });
  }

  // From this part's first unit, by the caller's rows.
  Matrix<Real> result_plane(Index plane) const {
    return {call_.results.state.template at<Real>(index_, plane, 0, slice.first_unit()), call_.design.width};
  }

  // The results get what no step will replace: all planes of a row without steps, and zeros for COLA's signal.
  void read_state(Index b) const {
    Feed<Real>& feed = window_.feed;
    const int outputs = slice.cell.outputs;
    for (int plane = 0; plane < kStatePrivate + slice.cell.state; ++plane) {
      for (int n = 0; n < (plane < kStatePrivate ? outputs : 1); ++n) {
        const int own = plane == kStateH ? n : plane >= kStatePrivate ? outputs + plane - kStatePrivate : -1;
        Real* row = own < 0 ? row_ : slice.first[own][b] + slice.first_unit();
        feed.read_state(index_, plane, b, n * slice.U + slice.first_unit(), slice.units, row);
        copy_rows_out(feed.length[b] ? slice.zeros() : Matrix<Real>{row}, 1, slice.units,
                      result_plane(plane).from(feed.order[b], n * slice.U));
      }
    }
  }

  TraceView<Real> traces_in(const Array& state) const {
    const Index entry = state.stride[1] / Index(sizeof(Real));
    return {state.at<Real>(index_, call_.design.planes, 0, slice.first_unit()), state.stride[2] / Index(sizeof(Real)),
            entry * (trace_planes() / Index(slice.cell.traced.size())), entry, window_.feed.order};
  }

  // Traces whose units do not lie together pass through the results.
  TraceView<Real> given_traces() const {
    const Array& state = call_.batch.state;
    if (!state) return {slice.zeros().data};
    if (state.stride[3] == sizeof(Real)) return traces_in(state);
    for (Index plane = call_.design.planes; plane < call_.design.planes + trace_planes(); ++plane) {
      for (Index b = 0; b < call_.batch.B; ++b) {
        read_row(state.at<char>(index_, plane, b, slice.first_unit()), state.type, state.stride[3], slice.units,
                 result_plane(plane)[b]);
      }
    }
    return traces_in(call_.results.state);
  }

  void add_rate_penalty(Matrix<Real> h, Matrix<Real> g) const {
    const Index rows = window_.rows();
    const Real target = slice.cell.target_rate, strength = slice.cell.rate_penalty / rows;
    sweep<Real>(slice.units, [&](Index i, auto access) COLA_LAMBDA {
      Vec<Real> sum{};
      for (Index n = 0; n < rows; ++n) sum += access.get(h[n] + i);
      const Vec<Real> penalty = strength * (sum / Real(rows) - target);
      for (Index n = 0; n < rows; ++n) access.put(g[n] + i, access.get(g[n] + i) + penalty);
    });
  }

  const ModelCall& call_;
  const Index index_;
  const SharedLayer<Real>& shared_;
  Window<Real>& window_;
  const Incoming<Real> g_;
  Parameter<Real> weight_;
  Constants<Real> constants_;
  ForwardScan<Real> forward_;
  std::optional<BackwardScan<Real>> backward_;
  std::optional<Traces<Real>> traces_;
  Panels<Real> flipped_hh_, flipped_xh_;
  Real *row_, *kept_traces_ = nullptr;
  bool flips_are_stale_ = true;
  int turn_ = 0;
};

}  // namespace cola::COLA_ISA::scan
