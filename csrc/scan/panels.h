// A matrix stored as panels of columns, one register tile wide, and the copies between it and a caller's matrix.
#pragma once

#include "common/product.h"
#include "common/rows.h"

namespace cola::COLA_ISA::scan {

// Calls body(access) for one vector of which the first `count` elements exist.
template <class Real, class Body>
COLA_INLINE void with_access(Index count, Body body) {
  count == kLanes<Real> ? body(Access<Real, true>{}) : body(Access<Real, false>{count});
}

// Swaps the blocks of `Distance` lanes that lie off the diagonal of two rows.
template <int Distance, int Lanes, bool Second>
struct Interleave {
  static constexpr int at(int lane) { return (lane & Distance ? lane - Distance + Lanes : lane) + Second * Distance; }
};

template <int Distance = 1, class V>
COLA_INLINE void transpose(V* rows) {
  constexpr int lanes = kLanes<ElementOf<V>>;
  if constexpr (Distance < lanes) {
    unroll<lanes>([&](auto i) COLA_LAMBDA {
      if constexpr (!(decltype(i)::value & Distance)) {
        const V a = rows[i()], b = rows[i() + Distance];
        rows[i()] = shuffle<Interleave<Distance, lanes, false>>(a, b);
        rows[i() + Distance] = shuffle<Interleave<Distance, lanes, true>>(a, b);
      }
    });
    transpose<2 * Distance>(rows);
  }
}

// Transposes a square of whole vectors.
template <class Real>
__attribute__((noinline)) void flip_square(Matrix<Real> from, Matrix<Real> to) {
  Vec<Real> square[kLanes<Real>];
  unroll<kLanes<Real>>([&](auto i) COLA_LAMBDA { square[i()] = load(from[i()]); });
  transpose(square);
  unroll<kLanes<Real>>([&](auto i) COLA_LAMBDA { store(to[i()], square[i()]); });
}

// Transposes at most one square. If `padded`, the rows of `to` get whole vectors, which end in zeros.
template <class Real>
__attribute__((noinline)) void flip(Matrix<Real> from, Index rows, Index columns, Matrix<Real> to, bool padded) {
  constexpr int lanes = kLanes<Real>;
  if (rows == lanes && columns == lanes) return flip_square(from, to);
  alignas(64) Real values[lanes * lanes];
  const Matrix<Real> square{values, lanes};
  for (Index i = 0; i < lanes; ++i) store(square[i], i < rows ? load_first(from[i], columns) : Vec<Real>{});
  flip_square(square, square);
  for (Index j = 0; j < columns; ++j) store_first(to[j], load(square[j]), padded ? lanes : rows);
}

// Some units' columns of a caller's matrix: a run of them for each gate or output. A copy pads each run with zeros.
template <class Real>
struct Columns {
  Index runs, stride;
  Range units;

  static Columns all(Index count) { return {1, count, {0, count}}; }

  Index pitch() const { return round_up(units.size(), kLanes<Real>); }  // from run to run in a copy
  Index width() const { return runs * pitch(); }
  Index used() const { return width() - pitch() + units.size(); }  // without the last padding
  Index first(Index run) const { return run * stride + units.first; }
};

template <class Real>
class Panels {
  static constexpr int lanes = kLanes<Real>;

 public:
  Real* data = nullptr;

  Panels() = default;
  Panels(Workspace& space, Index rows, Index columns)
      : height_(rows), vectors_(ceil_div(columns, lanes)), count_(ceil_div(vectors_, kTileVectors)), rows_{0, rows} {
    narrow_ = vectors_ / count_;
    data = space.take<Real>(size());
  }

  // A view of some of the rows.
  Panels rows(Range rows) const {
    Panels view = *this;
    view.rows_ = rows;
    return view;
  }

  Index depth() const { return rows_.size(); }
  Index size() const { return height_ * vectors_ * lanes; }  // of all rows, which lie together from `data` on

  // Calls each(first column, panel). A panel's stride is its width.
  template <class Each>
  COLA_INLINE void for_panels(Each each, bool backwards = false) const {
    const Index wider = vectors_ - narrow_ * count_;
    for (Index n = 0; n < count_; ++n) {
      const Index p = backwards ? count_ - 1 - n : n;
      const Index first = (p * narrow_ + std::min(p, wider)) * lanes, width = (narrow_ + (p < wider)) * lanes;
      each(first, Matrix<Real>{data + first * height_ + rows_.first * width, width});
    }
  }

  // Calls each(column here, the caller's columns, the vectors here) for each vector of columns.
  template <class Each>
  COLA_INLINE void for_vectors(const Columns<Real>& columns, Each each) const {
    Index run = 0, unit = 0;
    for_panels([&](Index first, Matrix<Real> panel) COLA_LAMBDA {
      for (Index j = 0; j < panel.stride; j += lanes) {
        const Index at = columns.first(run) + unit, left = columns.units.size() - unit;
        each(first + j, Range{at, at + std::min<Index>(left, lanes)}, panel.from(0, j));
        run += left <= lanes;
        unit = left <= lanes ? 0 : unit + lanes;
      }
    });
  }

  // Calls each(offset in a caller's matrix, offset from `data`, access) for every vector.
  template <class Each>
  COLA_INLINE void for_elements(const Columns<Real>& columns, Index stride, Each each) const {
    constexpr Index kRowsAtOnce = 8;
    for (Index top = 0; top < depth(); top += kRowsAtOnce) {
      const Index end = std::min(top + kRowsAtOnce, depth());
      for_vectors(columns, [&](Index, Range given, Matrix<Real> own) COLA_LAMBDA {
        with_access<Real>(given.size(), [&](auto access) COLA_LAMBDA {
#pragma GCC unroll 1
          for (Index row = top; row < end; ++row) each(row * stride + given.first, own[row] - data, access);
        });
      });
    }
  }

  __attribute__((noinline)) void read(Matrix<Real> from, const Columns<Real>& columns) const {
    for_elements(columns, from.stride, [from, to = data](Index given, Index own, auto access) COLA_LAMBDA {
      store(to + own, access.get(from.data + given));
    });
  }

  __attribute__((noinline)) void write(Matrix<Real> to, const Columns<Real>& columns) const {
    for_elements(columns, to.stride, [to, from = data](Index given, Index own, auto access) COLA_LAMBDA {
      access.put(to.data + given, load(from + own));
    });
  }

  // As read, where `columns` picks rows of the caller's matrix.
  __attribute__((noinline)) void read_flipped(Matrix<Real> from, const Columns<Real>& columns) const {
    for_vectors(columns, [&](Index, Range given, Matrix<Real> own) COLA_LAMBDA {
      for (Index k = 0; k < depth(); k += lanes) {
        flip(from.from(given.first, k), given.size(), std::min<Index>(lanes, depth() - k), own.from(k), true);
      }
    });
  }

  __attribute__((noinline)) void write_flipped(Matrix<Real> to, const Columns<Real>& columns) const {
    for_vectors(columns, [&](Index, Range given, Matrix<Real> own) COLA_LAMBDA {
      for (Index k = 0; k < depth(); k += lanes) {
        flip(own.from(k), std::min<Index>(lanes, depth() - k), given.size(), to.from(given.first, k), false);
      }
    });
  }

  // Becomes the transpose of `other`, less any of its last padding.
  __attribute__((noinline)) void read_flipped(const Panels& other) const {
    other.for_panels([&](Index first, Matrix<Real> panel) COLA_LAMBDA {
      const Range own{first, std::min(first + panel.stride, depth())};
      rows(own).read_flipped(panel, Columns<Real>::all(other.depth()));
    });
  }

  __attribute__((noinline)) void clear() const {
    for_panels([&](Index, Matrix<Real> panel) COLA_LAMBDA { std::fill_n(panel.data, depth() * panel.stride, 0); });
  }

  // c (+)= a times these rows.
  void multiply(Matrix<Real> a, Matrix<Real> c, Index rows, Mode mode, bool backwards = false) const {
    const auto with_panel = [&](Index first, Matrix<Real> panel) COLA_LAMBDA {
      product(plain(a), panel, c.from(0, first), rows, panel.stride, depth(), mode);
    };
    for_panels(with_panel, backwards);
  }

  // These rows (+)= z^T d, over `count` rows of both.
  __attribute__((noinline)) void accumulate(Left<Real> z_transposed, Matrix<Real> d, Index count, Mode mode) const {
    for_panels([&](Index first, Matrix<Real> panel)
                   COLA_LAMBDA { product(z_transposed, d.from(0, first), panel, depth(), panel.stride, count, mode); });
  }

 private:
  Index height_ = 0, vectors_ = 0, count_ = 0, narrow_ = 0;
  Range rows_;
};

}  // namespace cola::COLA_ISA::scan
