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
  const Index groups;  // of rows; each goes through all steps before the next starts

  Part(const rnn::Layer& layer, const Seat& seat, bool by_units)
      : rows(by_units ? Range{0, layer.B}
                      : Range{boundary(layer, seat.rank, seat.size), boundary(layer, seat.rank + 1, seat.size)}),
        units(by_units ? units_of(layer.H, seat.rank, seat.size, kLanes<Real>) : Range{0, layer.H}),
        groups(ceil_div(rows.size(), kMostRows)) {}

  Range group(Index index) const {
    const Range share = share_of(rows.size(), index, groups);
    return {rows.first + share.first, rows.first + share.end};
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
};

// Those of `rows` that step k holds.
inline Range live_rows(const rnn::Steps& steps, Index k, Range rows) {
  return {rows.first, std::clamp(steps.live(k), rows.first, rows.end)};
}

template <class Real>
class alignas(64) ForwardScan {
 public:
  ForwardScan(Workspace& space, const Seat& seat, const Direction<Real>& d, Matrix<Real> h_n, bool by_units)
      : d_(d),
        part_(d.layer, seat, by_units),
        h_n_(h_n),
        w_xh_(space, d.w_xh.from(part_.units.first), d.layer.D, part_.units.size(), true, d.layer.N()),
        w_hh_(space, d.w_hh.from(part_.units.first), d.layer.H, part_.units.size(), true, d.layer.N()),
        u_(space.matrix<Real>(kMostRows, d.layer.D)),
        x_(space.matrix<Real>(kMostRows + 2, part_.units.size())) {}

  Index steps() const { return part_.groups * d_.steps.T; }

  void advance(Index n) {
    const Index k = n % d_.steps.T;
    const Range group = part_.group(n / d_.steps.T), rows = live_rows(d_.steps, k, group);
    if (n == 0) sum_biases();
    if (k == 0 || k == projected_) {
      projected_ = project_inputs(k, group, x_[kMostRows]);
      next_x_ = x_;
    }
    step(k, rows, next_x_);
    next_x_ = next_x_.from(rows.size());
  }

 private:
  static constexpr Index kMostRows = Part<Real>::kMostRows;

  void sum_biases() {
    Real* bias = x_[kMostRows];
    fill_padded(bias, part_.units.size(), Real(0));
    for (const Array& given : d_.layer.weights[d_.index].bias) {
      if (!given) break;
      for_vectors(given.at<Real>(part_.units.first), part_.units.size(),
                  [&](Index i, Vec<Real> b) COLA_LAMBDA { store(bias + i, load(bias + i) + b); });
    }
  }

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
        write_out(h[b], width, [&](Index i) COLA_LAMBDA { return vtanh(load(sum + i)); });
      }
    }
    for (Index b = live_rows(d_.steps, k + 1, rows).end; b < rows.end; ++b) std::copy_n(h[b], width, h_n_[b] + first);
  }

  const Direction<Real>& d_;
  Part<Real> part_;
  Matrix<Real> h_n_;
  Operand<Real> w_xh_, w_hh_;
  Matrix<Real> u_, x_, next_x_;
  Index projected_ = 0;  // the first step that x_ does not hold
};

template <class Real>
class alignas(64) BpttScan {
 public:
  BpttScan(Workspace& space, const Seat& seat, const Signals<Real>& signals, bool by_units)
      : signals_(signals),
        part_(signals.layer, seat, by_units),
        w_hh_(space, signals.w_hh.from(0, part_.units.first), signals.layer.H, part_.units.size(), false,
              signals.layer.N()) {}

  Index steps() const { return part_.groups * signals_.steps.T; }

  void advance(Index n) {
    const Index T = signals_.steps.T, k = T - 1 - n % T;
    step(k, live_rows(signals_.steps, k, part_.group(n / T)));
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

template <class Scan, class Real, class... Arguments>
void run_scan(const rnn::Layer& layer, const Split<Real>& split, const Runtime& runtime, Workspace& space, Watch& watch,
              const Arguments&... arguments) {
  const Team team(split.threads, runtime, watch);
  Scan* scans = make_workers<Scan>(team.parts, space, watch, arguments..., split.by_units);
  const double per_row = 2.0 * (layer.H + layer.D) * layer.H;
  const double per_step = per_row * std::min(layer.B, Part<Real>::kMostRows) / team.parts;
  if (split.by_units) {
    team.loop(per_step, [&](Thread& thread, Index n) {
      thread.each([&](int part) { scans[part].advance(n); });
      return n + 1 < scans[thread.parts.first].steps();
    });
  } else {
    const auto work = [&](int part) {
      for (Index n = 0; n < scans[part].steps() && watch.go_on(per_step); ++n) scans[part].advance(n);
    };
    team.each(work, per_row * layer.N());
  }
}

}  // namespace cola::COLA_ISA
