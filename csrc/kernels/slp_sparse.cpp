// `gain` and `spread` on a CSR update. The pattern is checked, and copied, before anything is indexed with it.
#include "slp/gain.h"
#include "slp/siblings.h"

namespace cola::COLA_ISA::slp {

// The row and column of each stored entry.
class Pattern {
 public:
  explicit Pattern(const SparseJob& job)
      : count(job.update.shape[0]), starts(job.rows + 1), places_(2, count + 16, {}) {
    read_row(job.starts.data, job.starts.type, job.starts.stride[0], job.rows + 1, starts.data());
  }

  const std::uint32_t* rows() const { return places_[0]; }
  const std::uint32_t* columns() const { return places_[1]; }

  template <class Integer>
  Fault read(const Integer* indices, Index width) {
    const Index height = starts.size() - 1, count = this->count;
    const Index* start = starts.data();
    Index broken = start[0] != 0 || start[height] != count;
    for (Index i = 0; i < height; ++i) broken |= start[i] > start[i + 1];
    if (broken) return Fault::row_starts;
    std::uint32_t* __restrict row = places_[0], * __restrict column = places_[1];
    fill_rows(row, [](Index i, bool) { return std::uint32_t(i); });
    std::uint32_t outside = 0, unsorted = 0;
    for (Index e = 0; e < count; ++e) {
      outside |= std::make_unsigned_t<Integer>(indices[e]) >= std::make_unsigned_t<Integer>(width);
      column[e] = std::uint32_t(indices[e]);
    }
    for (Index e = 1; e < count; ++e) unsorted |= (row[e] == row[e - 1]) & (column[e] <= column[e - 1]);
    return outside ? Fault::column : unsorted ? Fault::order : Fault::none;
  }

  // Sets the entries of row i to value(i, whether it has any). Writes up to a vector past the end.
  template <class Element, class Value>
  void fill_rows(Element* entries, Value value) const {
    const Index* start = starts.data();
    for (Index i = 0, height = starts.size() - 1; i < height; ++i) {
      Index e = start[i];
      const Index end = start[i + 1];
      const Vec<Element> same = splat<Element>(value(i, e < end));
      do store(entries + e, same);
      while ((e += kLanes<Element>) < end);
    }
  }

  const Index count;
  std::vector<Index> starts;

 private:
  Rows<std::uint32_t> places_;
};

template <class Real>
void sparse_gain(const SparseJob& job, const Pattern& pattern, const Real* update, Real* result) {
  const Rows<double> rows(2, job.rows), columns(2, job.columns);
  const std::uint32_t *row = pattern.rows(), *column = pattern.columns();
  for (Index e = 0; e < pattern.count; ++e) {
    const double size = __builtin_fabs(update[e]);
    rows[update[e] < 0][row[e]] += size, columns[update[e] < 0][column[e]] += size;
  }
  sums_to_gains(rows, job.rows, job.rule.pre, job.rule.sum, nullptr);
  sums_to_gains(columns, job.columns, job.rule.post, job.rule.sum, job.column_gain.at<double>());
  for (Index e = 0; e < pattern.count; ++e) {
    result[e] = Real(update[e] * (1 + rows[update[e] < 0][row[e]] + columns[update[e] < 0][column[e]]));
  }
}

template <class Real>
void sparse_spread(const SparseJob& job, const Pattern& pattern, const Real* update, Real* __restrict result) {
  using Key = typename Siblings<Real>::Key;
  const Index count = pattern.count;
  const bool share = job.rule.form == Form::share;
  const std::uint32_t *row = pattern.rows(), *column = pattern.columns();
  Siblings<Real> siblings(count);
  const Rows<Real> received(1, count, {});
  Key* keys = siblings.keys();
  Real *amounts = siblings.amounts(), *sums = received[0];
  const auto scale = [&](const Side& side, Real* to) {
    const Real ltp = Real(side.ltp), ltd = Real(side.ltd);
    for (Index e = 0; e < count; ++e) to[e] = update[e] * (update[e] > 0 ? ltp : ltd);
  };
  std::copy_n(update, count, result);

  if (const Side& pre = job.rule.pre; pre.acts()) {
    Key offset = 0;
    pattern.fill_rows(keys, [&](Index, bool used) { return offset += used * Key(job.columns + pre.radius); });
    for (Index e = 0; e < count; ++e) keys[e] += column[e];
    scale(pre, amounts);
    siblings.receive(job.columns, Key(pre.radius), share, sums);
    for (Index e = 0; e < count; ++e) result[e] += sums[e];
  }

  if (const Side& post = job.rule.post; post.acts()) {
    // A counting sort puts the entries column after column, and run backwards it finds them again.
    struct Line {
      Index next;
      Key offset;
    };
    std::vector<Line> lines(job.columns);
    for (Index e = 0; e < count; ++e) ++lines[column[e]].next;
    Line total{};
    for (Line& line : lines) {
      const Index size = std::exchange(line, total).next;
      total = {total.next + size, total.offset + (size > 0) * Key(job.rows + post.radius)};
    }
    scale(post, sums);
    // With many columns the places outgrow the cache, so they are fetched a few entries ahead.
    constexpr Index kAhead = 16;
    const bool far = job.columns > 4096;
    for (Index e = 0; e < count; ++e) {
      if (far && e + kAhead < count)
        prefetch(keys, lines[column[e + kAhead]].next), prefetch(amounts, lines[column[e + kAhead]].next);
      Line& line = lines[column[e]];
      const Index place = line.next++;
      keys[place] = line.offset + row[e], amounts[place] = sums[e];
    }
    siblings.receive(job.rows, Key(post.radius), share, sums);
    for (Index e = count - 1; e >= 0; --e) {
      if (far && e >= kAhead) prefetch(sums, lines[column[e - kAhead]].next - 1);
      result[e] += sums[--lines[column[e]].next];
    }
  }
}

template <class Real>
Fault propagate(const SparseJob& job) {
  const FlushDenormals flush;
  Pattern pattern(job);
  const Fault fault = job.indices.type == Type::i32 ? pattern.read(job.indices.at<std::int32_t>(), job.columns)
                                                    : pattern.read(job.indices.at<std::int64_t>(), job.columns);
  if (fault != Fault::none || pattern.count == 0) return fault;
  const Real* update = job.update.at<Real>();
  if (!in_range(update, pattern.count)) return Fault::value;
  (job.rule.form == Form::gain ? sparse_gain<Real> : sparse_spread<Real>)(job, pattern, update, job.result.at<Real>());
  return Fault::none;
}

}  // namespace cola::COLA_ISA::slp

template <>
cola::slp::Fault cola::slp::sparse<cola::kIsa>(const SparseJob& job) {
  using COLA_ISA::slp::propagate;
  return job.update.type == Type::f32 ? propagate<float>(job) : propagate<double>(job);
}
