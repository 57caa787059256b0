// One part's hidden maps and its terms of the rule. A position counts as a row, so the statistics are per channel.
#pragma once

#include "conv/seat.h"
#include "online/feed.h"
#include "online/step_size.h"

namespace cola::COLA_ISA::conv {

template <class Real>
class Cell {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;

 public:
  // Sums over this part's rows, which the other parts read.
  enum Sum { kS, kQ, kSAC, kSAA, kPower, kSums };

  const Matrix<Real> h;  // [images positions, H]

  Cell(Workspace& space, const Job& job, Seat seat, Shape shape)
      : h(packed_matrix<Real>(space, seat.images_among(job.head.batch.B) * shape.positions(), shape.channels)),
        job_(job),
        seat_(seat),
        shape_(shape),
        N_(shape.positions()),
        H_(shape.channels),
        stats_(space.matrix<Real>(kStatSignal + 1, H_)),
        sums_(space.matrix<Real>(kSums, H_)),
        line_(space.take<Real>(H_)) {
    const Index rows = seat.images_among(job.head.batch.B) * N_;
    for (Signal<Real>* signal : {&now_, &prev_}) {
      for (Matrix<Real>* plane : {&signal->s, &signal->delta, &signal->slope})
        *plane = packed_matrix<Real>(space, job.head.learning() || job.state ? rows : 0, H_);
    }
  }

  void start(const Feed<Real>& feed) {
    for (int row = 0; row <= kStatSignal; ++row) copy_in(saved_stats()[row], H_, stats_[row]);
    for (Index i = 0; i < H_; i += lanes)
      store(stats_[kStatMu] + i, clip(load(stats_[kStatMu] + i), job_.head.model.settings.mu_max));
    for (Index image = 0; image < seat_.images_among(feed.live); ++image) {
      if (!job_.state) {
        reset(image);
        continue;
      }
      for_state(job_.state, feed, image, [&](StateRow plane, Index row, Real* given) {
        Real* to = is_held(plane) ? plane_of(plane)[row] : line_;
        read_in(job_.state, reinterpret_cast<char*>(given), H_, to, [&](V x) COLA_LAMBDA { peak_.see(x); });
      });
    }
  }

  bool saw_bad_state() const { return !peak_.within(std::numeric_limits<Real>::max()); }

  void reset(Index image) const { std::fill_n(h[image * N_], N_ * h.stride, Real(0)); }

  // After a row's last step. `r` is its readout trace.
  void store_state(const Feed<Real>& feed, Index image, const Real* r) const {
    const bool scored = feed.scored[seat_.row(image)];
    for_state(job_.new_state, feed, image, [&](StateRow plane, Index row, Real* to) {
      if (plane == kStateR) return copy_out(r, H_, to);
      if (plane == kStateH || (scored && is_held(plane))) return copy_out(plane_of(plane)[row], H_, to);
      write_out(to, H_, [&](Index) COLA_LAMBDA { return splat(Real(scored)); });
    });
  }

  // h = tanh(x + more + bias), where `more` may be null. Writes each image's mean into its row of `means`.
  void activate(Index images, Matrix<Real> x, const Matrix<Real>* more, const Real* bias, Matrix<Real> means) const {
    for (Index image = 0; image < images; ++image) {
      for (Index i = 0; i < H_; i += lanes) {
        const V b = load(bias + i);
        V sum{};
        for (Index at = image * N_ * h.stride + i, end = at + N_ * h.stride; at < end; at += h.stride) {
          const V value = vtanh(load(x.data + at) + b + (more ? load(more->data + at) : V{}));
          store(h.data + at, value);
          sum += value;
        }
        store(means[seat_.row(image)] + i, sum / Real(N_));
      }
    }
  }

  // From g, the gradient by each row's mean, to delta. Adds delta's sum over all positions to `total`.
  void teach(const Feed<Real>& feed, Matrix<Real> g, Real* total) const {
    for (Sum sum : {kS, kQ, kPower}) fill_padded(sums_[sum], H_, Real(0));
    const Index* paired = feed.paired;
    for (Index image = 0; image < seat_.images_among(feed.live); ++image) {
      const Index b = seat_.row(image);
      paired = std::lower_bound<const Index*>(paired, feed.paired + feed.paired_count, b);
      const bool is_paired = paired < feed.paired + feed.paired_count && *paired == b;
      for (Index i = 0; i < H_; i += lanes) {
        const Signal<Real> now = part_of(now_, image, i);
        const Matrix<Real> outputs = h.from(image * N_, i);
        const V by_h = load(g[b] + i) / Real(N_), mu = load(stats_[kStatMu] + i);
        const Real per_w = feed.per_w[b];
        V sum{}, power{};
        for (Index n = 0, N = N_; n < N; ++n) {
          const V output = load(outputs[n]), slope = 1 - output * output;
          const V s = slope * by_h, delta = teaching_signal(s, slope, mu);
          store(now.s[n], s);
          store(now.delta[n], delta);
          store(now.slope[n], slope);
          sum += delta;
          power += (delta * per_w) * (delta * per_w);
        }
        add_to(total + i, sum);
        add_to(sums_[kPower] + i, power);
        if (!is_paired) continue;
        const auto [S, Q] = persistence_sums(now, part_of(prev_, image, i), AllRows(), N_);
        add_to(sums_[kS] + i, S);
        add_to(sums_[kQ] + i, Q);
      }
    }
  }

  Matrix<Real> delta() const { return now_.delta; }

  // Once all parts have taught. cell_of(p) is part p's cell.
  template <class CellOf>
  void find_steps(CellOf cell_of, const UnitSteps<Real>& sizes, Real* steps) const {
    for (Index i = 0; i < H_; i += lanes)
      store(steps + i, sizes(stats_[kStatSignal] + i, total(cell_of, kPower, i) / Real(N_)));
  }

  // Once all parts have taught: fits alpha, and sums this part's terms for mu.
  template <class CellOf>
  void track_alpha(CellOf cell_of, const Feed<Real>& feed) const {
    if (!feed.paired_count) return;
    for (Index i = 0; i < H_; i += lanes) {
      fit_alpha(stats_.from(0, i), total(cell_of, kS, i), total(cell_of, kQ, i), feed.paired_count * N_, settings());
    }
    for (Sum sum : {kSAC, kSAA}) fill_padded(sums_[sum], H_, Real(0));
    for (Index pair = feed.paired_count - 1; pair >= 0; --pair) {  // backwards, while the last are in the cache
      const Index b = feed.paired[pair], image = b / seat_.parts;
      for (Index i = 0; b == seat_.row(image) && i < H_; i += lanes) {
        const V alpha = load(stats_[kStatAlpha] + i);
        const auto [SAC, SAA] = gain_sums(alpha, part_of(now_, image, i), part_of(prev_, image, i), AllRows(), N_);
        add_to(sums_[kSAC] + i, SAC);
        add_to(sums_[kSAA] + i, SAA);
      }
    }
  }

  // Once all parts have tracked alpha. Ends a scored step.
  template <class CellOf>
  void track_mu(CellOf cell_of, const Feed<Real>& feed) {
    for (Index i = 0; feed.paired_count && i < H_; i += lanes) {
      fit_mu(stats_.from(0, i), total(cell_of, kSAC, i), total(cell_of, kSAA, i), feed.paired_count * N_, settings());
    }
    std::swap(now_, prev_);
  }

  void show_stats(Peak<Real>& peak) const {
    for (int row = 0; row <= kStatSignal; ++row) peak.see(stats_[row], H_);
  }

  void store_stats() const {
    for (int row = 0; row <= kStatSignal; ++row) copy_out(stats_[row], H_, saved_stats()[row]);
  }

 private:
  struct AllRows {
    Index operator[](Index i) const { return i; }
  };

  static void add_to(Real* sum, V term) { store(sum, load(sum) + term); }
  static bool is_held(StateRow plane) { return plane != kStateR && plane != kStateScored; }

  const Settings& settings() const { return job_.head.model.settings; }
  Matrix<Real> saved_stats() const { return {job_.head.model.template at<Real>(job_.head.design.stats), H_}; }

  Matrix<Real> plane_of(StateRow plane) const {
    return plane == kStateH ? h : plane == kStateS ? prev_.s : plane == kStateDelta ? prev_.delta : prev_.slope;
  }

  Signal<Real> part_of(const Signal<Real>& signal, Index image, Index unit) const {
    return {signal.s.from(image * N_, unit), signal.delta.from(image * N_, unit), signal.slope.from(image * N_, unit)};
  }

  template <class CellOf>
  V total(CellOf cell_of, Sum sum, Index unit) const {
    V total{};
    for (int p = 0; p < seat_.parts; ++p) total += load(cell_of(p).sums_[sum] + unit);
    return total;
  }

  // Calls each(plane, row of this part's planes, the caller's channels) for each position of an image.
  template <class Each>
  void for_state(const Array& state, const Feed<Real>& feed, Index image, Each each) const {
    const Index b = feed.order[seat_.row(image)];
    for (int plane = 0; plane < kStatePrivate; ++plane) {
      for (Index y = 0, row = image * N_; y < shape_.Y; ++y) {
        for (Index x = 0; x < shape_.X; ++x) each(StateRow(plane), row++, state.at<Real>(plane, y, x, b));
      }
    }
  }

  const Job& job_;
  Seat seat_;
  Shape shape_;
  Index N_, H_;
  Matrix<Real> stats_, sums_;
  Real* line_;
  Signal<Real> now_, prev_;
  Peak<Real> peak_;
};

}  // namespace cola::COLA_ISA::conv
