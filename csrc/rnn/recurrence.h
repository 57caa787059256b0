// The two scans with a recurrent product: the forward pass, and backpropagation through time.
//
// With fixed weights the rows are independent, so threads take rows and never wait. When there are few rows, or the
// weights would not fit one core's cache, they take units instead and meet at a barrier after each step.
#pragma once

#include "rnn/direction.h"
#include "rnn/operand.h"
#include "rnn/signals.h"

namespace cola::COLA_ISA {

template <class Real>
struct Split {
  int threads;
  bool by_units;

  // `depth` is the length of the products that a step needs.
  Split(const rnn::Layer& layer, Index depth, const Runtime& runtime) {
    constexpr double kLeastPerStep = 4000, kCacheBytes = 512 << 10;
    constexpr Index kLeastRows = 4;
    const Index vectors = ceil_div(layer.H, kLanes<Real>);
    // With one row, the time goes to reading the weights, as if there were two.
    const double step = std::max(double(layer.N()) / layer.T, 2.0) * (depth + 24) * vectors, call = step * layer.T;
    const int rows = team_size(call, layer.B / kLeastRows, runtime);
    const int units =
        team_size(call, runtime.always_split ? vectors : std::min<double>(vectors, step / kLeastPerStep), runtime);
    by_units = units > rows || (units == rows && units > 1 && double(depth) * layer.H * sizeof(Real) > kCacheBytes);
    threads = by_units ? units : rows;
  }
};

// The rows and units of one thread.
template <class Real>
class Part {
 public:
  static constexpr Index kMostRows = 96;  // at a time, so that a step's operands stay in the cache

  const Range rows, units;

  Part(const rnn::Layer& layer, const Seat& seat, bool by_units)
      : rows(by_units ? Range{0, layer.B}
                      : Range{boundary(layer, seat.rank, seat.size), boundary(layer, seat.rank + 1, seat.size)}),
        units(by_units ? units_of<Real>(layer.H, seat.rank, seat.size) : Range{0, layer.H}),
        seat_(seat),
        by_units_(by_units),
        per_row_(2.0 * (layer.H + layer.D) * units.size()) {}

  // Calls scan(group of rows) until that returns false.
  template <class Scan>
  void for_groups(Scan scan) const {
    const Index groups = ceil_div(rows.size(), kMostRows);
    for (Index group = 0; group < groups; ++group) {
      const Share share(rows.size(), group, groups);
      if (!scan(Range{rows.first + share.first, rows.first + share.end()})) return;
    }
  }

  bool end_step(Index live) const {
    return by_units_ ? seat_.go_on_together(live * per_row_) : seat_.go_on(live * per_row_);
  }

 private:
  // The first row of a seat. Packed rows differ in length, so this evens out the steps and not the rows.
  static Index boundary(const rnn::Layer& layer, int rank, int size) {
    if (rank == 0 || rank == size || layer.N() == layer.T * layer.B) return layer.B * rank / size;
    const rnn::Steps steps = layer.steps(0);
    Index b = 0;
    for (Index length = layer.T, seen = 0; seen * size < layer.N() * rank; ++b, seen += length) {
      while (steps.live(length - 1) <= b) --length;
    }
    return b;
  }

  Seat seat_;
  bool by_units_;
  double per_row_;
};

// Those of `rows` that step k holds.
inline Range live_rows(const rnn::Steps& steps, Index k, Range rows) {
  return {rows.first, std::clamp(steps.live(k), rows.first, rows.end)};
}

template <class Real>
class ForwardScan {
 public:
  ForwardScan(Workspace& space, const Seat& seat, const Direction<Real>& d, Matrix<Real> h_n, bool by_units)
      : d_(d),
        part_(d.layer, seat, by_units),
        h_n_(h_n),
        w_xh_(space, d.w_xh.from(part_.units.first), d.layer.D, part_.units.size(), true, d.layer.N()),
        w_hh_(space, d.w_hh.from(part_.units.first), d.layer.H, part_.units.size(), true, d.layer.N()),
        u_(space.matrix<Real>(kMostRows, d.layer.D)),
        x_(space.matrix<Real>(kMostRows + 2, part_.units.size())) {}

  void run() {
    const Index width = part_.units.size();
    const Matrix<Real> bias = x_.from(kMostRows);
    fill_padded(bias[0], width, Real(0));
    for (const Array& given : d_.layer.weights[d_.index].bias) {
      if (!given) break;
      for_vectors(given.at<Real>(part_.units.first), width,
                  [&](Index i, Vec<Real> b) COLA_LAMBDA { store(bias[0] + i, load(bias[0] + i) + b); });
    }
    part_.for_groups([&](Range group) {
      for (Index k = 0; k < d_.steps.T;) {
        const Index end = project_inputs(k, group, bias[0]);
        for (Matrix<Real> x = x_; k < end; ++k) {
          const Range rows = live_rows(d_.steps, k, group);
          step(k, rows, x);
          if (!part_.end_step(rows.size())) return false;
          x = x.from(rows.size());
        }
      }
      return true;
    });
  }

 private:
  static constexpr Index kMostRows = Part<Real>::kMostRows;

  // x = W_xh u + b, for as many steps from k on as fit. Returns the step after them.
  Index project_inputs(Index k, Range group, const Real* bias) {
    Index n = 0;
    for (; k < d_.steps.T && n + group.size() <= kMostRows; ++k) {
      for (Index b = group.first, end = live_rows(d_.steps, k, group).end; b < end; ++b, ++n) {
        gather(d_.layer.inputs, d_.steps.template row<Real>(d_.layer.inputs, k, b), 0, d_.layer.D, u_[n]);
        copy_in(bias, part_.units.size(), x_[n]);
      }
    }
    w_xh_.add_product(u_, x_, n);
    return k;
  }

  void step(Index k, Range rows, Matrix<Real> x) {
    const Range carried = live_rows(d_.steps, k - 1, rows);
    if (k) w_hh_.add_product(d_.h.from(d_.steps.start(k - 1) + rows.first), x, carried.size());
    if (d_.h_0.data) w_hh_.add_product(d_.h_0.from(carried.end), x.from(carried.size()), rows.end - carried.end);

    const Index first = part_.units.first, width = part_.units.size();
    const Matrix<Real> h = d_.h.from(d_.steps.start(k), first);
    for (Index b = rows.first; b < rows.end; ++b) {
      const Real* sum = x[b - rows.first];
      if (d_.layer.relu) {
        write_out(h[b], width, [&](Index i) COLA_LAMBDA { return vmax(Vec<Real>{}, load(sum + i)); });
      } else {
        write_out(h[b], width, [&](Index i) COLA_LAMBDA { return tanh_cell(load(sum + i)).h; });
      }
    }
    for (Index b = live_rows(d_.steps, k + 1, rows).end; b < rows.end; ++b) std::copy_n(h[b], width, h_n_[b] + first);
  }

  const Direction<Real>& d_;
  Part<Real> part_;
  Matrix<Real> h_n_;
  Operand<Real> w_xh_, w_hh_;
  Matrix<Real> u_, x_;
};

template <class Real>
class BpttScan {
 public:
  BpttScan(Workspace& space, const Seat& seat, const Signals<Real>& signals, bool by_units)
      : signals_(signals),
        part_(signals.layer, seat, by_units),
        w_hh_(space, signals.w_hh.from(0, part_.units.first), signals.layer.H, part_.units.size(), false,
              signals.layer.N()) {}

  void run() {
    part_.for_groups([&](Range group) {
      for (Index k = signals_.steps.T - 1; k >= 0; --k) {
        const Range rows = live_rows(signals_.steps, k, group);
        step(k, rows);
        if (!part_.end_step(rows.size())) return false;
      }
      return true;
    });
  }

 private:
  void step(Index k, Range rows) {
    const rnn::Steps& steps = signals_.steps;
    const Matrix<Real> delta = signals_.delta.from(steps.start(k), part_.units.first);
    for (Index b = rows.first; b < rows.end; ++b) signals_.read_gradient(k, b, part_.units, delta[b]);
    if (k + 1 < steps.T) {
      const Matrix<Real> next = signals_.delta.from(steps.start(k + 1) + rows.first);
      w_hh_.add_product(next, delta.from(rows.first), live_rows(steps, k + 1, rows).size());
    }
    for (Index b = rows.first; b < rows.end; ++b) {
      Real* row = delta[b];
      signals_.for_slopes(k, b, part_.units,
                          [&](Index i, Vec<Real> slope) COLA_LAMBDA { store(row + i, slope * load(row + i)); });
    }
  }

  const Signals<Real>& signals_;
  Part<Real> part_;
  Operand<Real> w_hh_;
};

}  // namespace cola::COLA_ISA
