// `spread` on a CSR matrix: what each entry receives along its row, and then along its column.
#pragma once

#include "slp/pattern.h"
#include "slp/siblings.h"

namespace cola::COLA_ISA::slp {

template <class Real>
class SparseSpread {
  using Key = typename Siblings<Real>::Key;

 public:
  SparseSpread(const SparseJob& job, const Pattern& pattern, const Runtime& runtime)
      : job_(job),
        pattern_(pattern),
        runtime_(runtime),
        share_(job.rule.form == Form::share),
        update_(job.update.at<Real>()),
        result_(job.result.at<Real>()) {}

  void run() const {
    if (job_.rule.pre.acts()) {
      along_rows();
    } else {
      std::copy_n(update_, pattern_.count, result_);
    }
    if (!job_.rule.post.acts()) return;
    // Short rows make short loops, and with few siblings the sorted entries need no prefix sums.
    const double per_row = double(pattern_.count) / job_.rows;
    const double siblings = per_row / job_.columns * 2 * job_.rule.post.radius;
    per_row >= kLongRow&& siblings >= 8 ? down_columns() : down_sorted_columns();
  }

 private:
  static constexpr Index kLongRow = 24;

  void scale(const Side& side, Range entries, Real* __restrict to) const {
    const Real ltp = Real(side.ltp), ltd = Real(side.ltd), *x = update_ + entries.first;
    for (Index e = 0; e < entries.size(); ++e) to[e] = x[e] * (x[e] > 0 ? ltp : ltd);
  }

  // Takes blocks of whole rows that stay in the cache.
  void along_rows() const {
    constexpr Index kBlock = 4096;
    const std::vector<Index>& starts = pattern_.starts;
    const Index blocks = ceil_div(pattern_.count, kBlock), capacity = std::min(pattern_.count, kBlock + job_.columns);
    const int parts = threads_for(runtime_, 2 * pattern_.count);
    std::vector<Siblings<Real>> lists;
    for (int part = 0; part < parts; ++part) lists.emplace_back(capacity, job_.columns);
    const Rows<Real> received(parts, capacity, {});
    const auto first_row = [&](Index block) {
      return std::lower_bound(starts.begin(), starts.end() - 1, block * kBlock) - starts.begin();
    };
    share_out(blocks, parts, runtime_, [&](int part, Range own) {
      for (Index block = own.first; block < own.end; ++block)
        along_block({first_row(block), first_row(block + 1)}, lists[part], received[part]);
    });
  }

  void along_block(Range rows, Siblings<Real>& siblings, Real* sums) const {
    const Side& pre = job_.rule.pre;
    const Range entries{pattern_.starts[rows.first], pattern_.starts[rows.end]};
    const Index count = entries.size();
    if (!count) return;
    Key offset = 0, *keys = siblings.keys();
    const std::uint32_t* column = pattern_.columns() + entries.first;
    pattern_.fill_rows(rows, keys, [&](Index, bool used) { return offset += used * Key(job_.columns + pre.radius); });
    for (Index e = 0; e < count; ++e) keys[e] += column[e];
    scale(pre, entries, siblings.amounts());
    siblings.receive(count, Key(pre.radius), share_, sums);
    for (Index e = 0; e < count; ++e) result_[entries.first + e] = update_[entries.first + e] + sums[e];
  }

  // A window of rows moves down the matrix, and each column keeps totals of what has entered it and what has left it.
  // The two add the same terms in the same order, so that a window of zeros gives exactly 0. Parts take bands of
  // columns.
  void down_columns() const {
    struct Totals {
      double entered, left;
    };
    const int parts = std::min<Index>(threads_for(runtime_, pattern_.count / 4), pattern_.count / job_.rows / kLongRow);
    const Rows<Real> all_amounts(1, pattern_.count, {});
    const Rows<std::int32_t> all_counts(1, job_.columns);
    const Rows<Totals> all_totals(1, job_.columns);
    const Rows<Range> bands(parts, job_.rows, {});
    share_out(job_.columns, parts, runtime_, [&](int part, Range columns) {
      const Range* band = find_band(columns, bands[part]);
      Real *amounts = all_amounts[0], *result = result_;
      std::int32_t* counts = all_counts[0];
      Totals* totals = all_totals[0];
      for (Index i = 0; i < job_.rows; ++i) scale(job_.rule.post, band[i], amounts + band[i].first);
      if (share_) {
        slide(
            band, [=](Index, Index j) { ++counts[j]; }, [=](Index, Index j) { --counts[j]; },
            [=](Index e, Index j) { amounts[e] /= Real(std::max(counts[j] - 1, 1)); });
      }
      slide(
          band, [=](Index e, Index j) { totals[j].entered += amounts[e]; },
          [=](Index e, Index j) { totals[j].left += amounts[e]; },
          [=](Index e, Index j) { result[e] += Real(totals[j].entered - totals[j].left - amounts[e]); });
    });
  }

  // Each row's entries in these columns.
  const Range* find_band(Range columns, Range* band) const {
    const std::uint32_t *column = pattern_.columns(), low = columns.first, high = columns.end;
    for (Index i = 0; i < job_.rows; ++i) {
      const Range row{pattern_.starts[i], pattern_.starts[i + 1]};
      std::uint32_t before = 0, after = 0;
      for (Index e = row.first; columns.size() < job_.columns && e < row.end; ++e) {
        before += column[e] < low;
        after += column[e] >= high;
      }
      band[i] = {row.first + before, row.end - after};
    }
    return band;
  }

  // Calls visit(entry, column) for each entry, once the rows within the radius have entered and the earlier ones have
  // left.
  template <class Enter, class Leave, class Visit>
  void slide(const Range* band, Enter enter, Leave leave, Visit visit) const {
    const auto for_row = [&](Index i, auto each) COLA_LAMBDA {
      if (i < 0 || i >= job_.rows) return;
      const std::uint32_t* column = pattern_.columns();
      Index e = band[i].first;
      for (const Index end = band[i].end; e + 4 <= end; e += 4) {
        const Index j[] = {column[e], column[e + 1], column[e + 2], column[e + 3]};  // read before anything is written
        unroll<4>([&](auto k) COLA_LAMBDA { each(e + k(), j[k()]); });
      }
      for (; e < band[i].end; ++e) each(e, column[e]);
    };
    const Index radius = job_.rule.post.radius;
    for (Index i = -radius; i < job_.rows; ++i) {
      for_row(i + radius, enter);
      for_row(i - radius - 1, leave);
      for_row(i, visit);
    }
  }

  // A counting sort puts the entries column after column, and run backwards it finds them again.
  void down_sorted_columns() const {
    struct Line {
      Index next;
      Key offset;
    };
    const Side& post = job_.rule.post;
    const Index count = pattern_.count;
    const std::uint32_t *row = pattern_.rows(), *column = pattern_.columns();
    Siblings<Real> siblings(count, job_.rows);
    const Rows<Real> received(1, count, {});
    Key* keys = siblings.keys();
    Real *amounts = siblings.amounts(), *sums = received[0], *result = result_;
    std::vector<Line> lines(job_.columns);
    for (Index e = 0; e < count; ++e) ++lines[column[e]].next;
    Line total{};
    for (Line& line : lines) {
      const Index size = std::exchange(line, total).next;
      total = {total.next + size, total.offset + (size > 0) * Key(job_.rows + post.radius)};
    }
    scale(post, {0, count}, sums);
    // With many columns the places outgrow the cache, so they are fetched a few entries ahead.
    constexpr Index kAhead = 16;
    const bool far = job_.columns > 4096;
    for (Index e = 0; e < count; ++e) {
      if (far && e + kAhead < count) {
        prefetch(keys, lines[column[e + kAhead]].next);
        prefetch(amounts, lines[column[e + kAhead]].next);
      }
      Line& line = lines[column[e]];
      const Index place = line.next++;
      keys[place] = line.offset + row[e];
      amounts[place] = sums[e];
    }
    siblings.receive(count, Key(post.radius), share_, sums);
    for (Index e = count - 1; e >= 0; --e) {
      if (far && e >= kAhead) prefetch(sums, lines[column[e - kAhead]].next - 1);
      result[e] += sums[--lines[column[e]].next];
    }
  }

  const SparseJob& job_;
  const Pattern& pattern_;
  const Runtime& runtime_;
  bool share_;
  const Real* update_;
  Real* result_;
};

}  // namespace cola::COLA_ISA::slp
