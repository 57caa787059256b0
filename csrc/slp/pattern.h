// The pattern of a CSR matrix. It is checked, and copied, before anything is indexed with it.
#pragma once

#include "slp/basics.h"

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
    std::uint32_t* __restrict row = places_[0];
    std::uint32_t* __restrict column = places_[1];
    fill_rows({0, height}, row, [](Index i, bool) { return std::uint32_t(i); });
    std::uint32_t outside = 0, unsorted = 0;
    for (Index e = 0; e < count; ++e) {
      outside |= std::make_unsigned_t<Integer>(indices[e]) >= std::make_unsigned_t<Integer>(width);
      column[e] = std::uint32_t(indices[e]);
    }
    for (Index e = 1; e < count; ++e) unsorted |= (row[e] == row[e - 1]) & (column[e] <= column[e - 1]);
    return outside ? Fault::column : unsorted ? Fault::order : Fault::none;
  }

  // Sets the entries of each row i to value(i, whether it has any). `entries` begins with the first row's, and gets up
  // to a vector more.
  template <class Element, class Value>
  void fill_rows(Range rows, Element* entries, Value value) const {
    const Index* start = starts.data();
    for (Index i = rows.first, first = start[i]; i < rows.end; ++i) {
      Index e = start[i] - first;
      const Index end = start[i + 1] - first;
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

}  // namespace cola::COLA_ISA::slp
