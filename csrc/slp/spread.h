// `spread` on a dense matrix, streamed one row at a time. The siblings on either side of an entry are a window of
// `radius` entries, so one sliding sum in each direction serves both sides.
#pragma once

#include "slp/windows.h"

namespace cola::COLA_ISA::slp {

// A thread owns a range of the target's rows, and reads `radius` rows of dW past each end of it.
template <class Real>
class Spread {
 public:
  // `mask` is null, or holds 0 and 1 and outlives this object.
  Spread(Index m, Index n, Range own, const Rule& rule, const Rows<Real>* mask, int parts)
      : m_(m),
        n_(n),
        own_(own),
        pre_(rule.pre.acts() ? rule.pre : Side{}),
        post_(rule.post.acts() ? rule.post : Side{}),
        mask_(mask),
        counted_(mask && rule.form == Form::share),
        zeros_(1, n),
        pre_shares_(counted_ ? m : 1, n),
        post_shares_(counted_ ? m : 1, n),
        row_shares_(m, 1) {
    for (int part = 0; part < parts; ++part) windows_.push_back({{n, pre_.radius, own}, {own.size(), post_.radius}});
    if (counted_) {
      count_siblings({Form::copy, {1, 1, pre_.radius}, {}}, pre_shares_);
      count_siblings({Form::copy, {}, {1, 1, post_.radius}}, post_shares_);
      return;
    }
    const bool share = rule.form == Form::share;
    for (Index j = 0; j < n; ++j) pre_shares_[0][j] = share ? sibling_share(j, n, pre_.radius) : 1;
    for (Index i = 0; i < m; ++i) row_shares_[i] = share ? sibling_share(i, m, post_.radius) : 1;
  }

  template <class Source, class Check>
  void run(Source source, Check check, const Target<Real> target, int part) {
    const auto [first, last] = share_of(m_, part, windows_.size());
    const Index radius = post_.radius;
    const Index start = std::max<Index>(first - radius, 0);
    Windows& windows = windows_[part];
    windows.down.start_at(start);
    for (Index i = start; i < last + radius; ++i) {
      const Real* row = i < m_ ? source(part, i, windows.along.needed()) : nullptr;
      if (!row && !radius && target.unchanged_by_zeros()) continue;
      Real *out = i >= first && i < last ? target[i] : nullptr,
           *above = i - radius >= first ? target[i - radius] : nullptr;
      if (row && out && pre_.radius) {
        slide(i, row, windows.along, {row + n_, out, above ? above : row, windows.down.next_suffix()});
      }
      if (!(mask_ ? take_row<true>(i, row, out, above, target, windows)
                  : take_row<false>(i, row, out, above, target, windows))) {
        check(row);
      }
    }
  }

 private:
  struct alignas(128) Windows {
    RowWindow<Real> along;
    ColumnWindow<Real> down;
  };

  static Real sibling_share(Index k, Index length, Index radius) {
    return 1 / Real(std::max<Index>(std::min(k, radius) + std::min(length - 1 - k, radius), 1));
  }

  // Copying the mask to its siblings counts them, and the synapse itself.
  void count_siblings(const Rule& copy, const Rows<Real>& shares) {
    Spread counter(m_, n_, {0, n_}, copy, nullptr, 1);
    counter.run([&](int, Index i, Range) { return (*mask_)[i]; }, [](const Real*) {}, {shares[0], shares.stride()}, 0);
    for (Real* at = shares[0]; at < shares[m_]; at += kLanes<Real>) store(at, 1 / vmax(load(at) - 1, splat(Real(1))));
  }

  void slide(Index i, const Real* row, const RowWindow<Real>& window, const Upcoming<Real>& upcoming) const {
    const Range needed = window.needed();
    const Real *changes = row + needed.first, *shares = pre_shares_[counted_ ? i : 0] + needed.first;
    const Vec<Real> ltp = splat(Real(pre_.ltp)), ltd = splat(Real(pre_.ltd));
    Real* amounts = window.amounts();
    sweep<Real>(needed.size(), [&](Index j, auto access) COLA_LAMBDA {
      const Vec<Real> x = access.get(changes + j);
      store(amounts + j, x * (x > 0 ? ltp : ltd) * load(shares + j));
    });
    window.slide(upcoming);
  }

  // Row i, `out`, gets dW, its siblings along the row and those above it. It completes the siblings below row
  // i - radius, `above`. Either is null if it is not this thread's. False if dW is out of range.
  template <bool kMasked>
  bool take_row(Index i, const Real* row, Real* out, Real* above, const Target<Real> target, Windows& windows) const {
    const Real *changes = row ? row + own_.first : zeros_[0], *left = zeros_[0], *right = zeros_[0];
    if (row && pre_.radius) left = windows.along.sums_from(own_.first - 1), right = left + 1 + pre_.radius;
    const Real* from_above = windows.down.sums();
    const Real* mask = kMasked && out ? (*mask_)[i] + own_.first : nullptr;
    Peak<Real> peak;
    const auto write = [&](Index j, auto access) COLA_LAMBDA {
      const Vec<Real> x = access.get(changes + j);
      if (!out) return x;
      peak.see(x);
      const Vec<Real> u = (x + load(from_above + j)) + (load(left + j) + load(right + j));
      target.write(out + j, kMasked ? u * load(mask + j) : u, access);
      return x;
    };
    if (!post_.radius) return sweep<Real>(own_.size(), write), peak.within(Real(kLargestValue));

    const Real share = row ? row_shares_[i] : 0;
    const Vec<Real> ltp = splat(Real(post_.ltp) * share), ltd = splat(Real(post_.ltd) * share);
    const Real* shares = kMasked && counted_ && row ? post_shares_[i] + own_.first : nullptr;
    const Real* mask_above = kMasked && above ? (*mask_)[i - post_.radius] + own_.first : nullptr;
    windows.down.push(
        [&](Index j, auto access) COLA_LAMBDA {
          const Vec<Real> x = write(j, access), amount = x * (x > 0 ? ltp : ltd);
          return shares ? amount * load(shares + j) : amount;
        },
        [&](Index j, Vec<Real> sum, auto access) COLA_LAMBDA {
          if (above) access.put(above + j, access.get(above + j) + (kMasked ? sum * load(mask_above + j) : sum));
        });
    return peak.within(Real(kLargestValue));
  }

  Index m_, n_;
  Range own_;
  Side pre_, post_;
  const Rows<Real>* mask_;
  bool counted_;  // shares differ from synapse to synapse
  Rows<Real> zeros_, pre_shares_, post_shares_;
  std::vector<Real> row_shares_;
  std::vector<Windows> windows_;
};

}  // namespace cola::COLA_ISA::slp
