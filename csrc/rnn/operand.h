// Some columns of a weight matrix, held as the right operand of many products.
#pragma once

#include "common/product.h"
#include "common/rows.h"

namespace cola::COLA_ISA {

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

template <class Real>
class Operand {
 public:
  // `source` is [depth, width] or, if `flipped`, [width, depth]. `uses` counts the rows that all products will have.
  Operand(Workspace& space, Matrix<Real> source, Index depth, Index width, bool flipped, Index uses)
      : source_(source), depth_(depth), width_(width), flipped_(flipped) {
    in_place_ = uses <= kFewRows && (flipped || width % lanes == 0);
    if (!in_place_) {
      panels_ = space.take<Real>(depth * round_up(width, lanes));
    } else if (flipped && depth % lanes) {
      tails_ = space.matrix<Real>(width + kFewRows, lanes);
    }
  }

  // c += a times the operand. The rows of c are padded as in Workspace::matrix.
  void add_product(Matrix<Real> a, Matrix<Real> c, Index rows) {
    if (rows <= 0) return;
    if (!ready_) prepare();
    if (!in_place_) {
      for_panels([&](Index first, Matrix<Real> panel) {
        product(plain(a), panel, c.from(0, first), rows, panel.stride, depth_, Mode::add);
      });
    } else if (!flipped_) {
      product(plain(a), source_, c, rows, width_, depth_, Mode::add);
    } else {
      if (depth_ >= lanes) dot_products(a, source_, c, rows, width_, depth_ - depth_ % lanes, Mode::add);
      if (!tails_.data) return;
      copy_tails(a, rows, tails_.from(width_));
      dot_products(tails_.from(width_), tails_, c, rows, width_, lanes, Mode::add);
    }
  }

 private:
  static constexpr int lanes = kLanes<Real>;
  // Up to here, a copy in panels would cost more than it saves.
  static constexpr Index kFewRows = 8;

  template <class Each>
  COLA_INLINE void for_panels(Each each) const {
    const Index vectors = ceil_div(width_, lanes), count = ceil_div(vectors, kTileVectors);
    const Index narrow = vectors / count, wider = vectors - narrow * count;
    for (Index p = 0, first = 0; p < count; ++p) {
      const Index width = (narrow + (p < wider)) * lanes;
      each(first, Matrix<Real>{panels_ + first * depth_, width});
      first += width;
    }
  }

  // What is left of each row after its last whole vector.
  void copy_tails(Matrix<Real> from, Index rows, Matrix<Real> to) const {
    const Index rest = depth_ % lanes;
    for (Index i = 0; i < rows; ++i) store(to[i], load_first(from[i] + depth_ - rest, rest));
  }

  // On first use, so that it happens in the cache of the thread that needs it, and only if that thread does.
  void prepare() {
    ready_ = true;
    if (tails_.data) copy_tails(source_, width_, tails_);
    if (in_place_) return;
    for_panels([&](Index first, Matrix<Real> panel) {
      const Index width = std::min(panel.stride, width_ - first);
      for (Index k = 0; !flipped_ && k < depth_; ++k) copy_in(source_[k] + first, width, panel[k]);
      for (Index j = 0; flipped_ && j < width; j += lanes) flip(source_.from(first + j), width - j, panel.from(0, j));
    });
  }

  // The first rows of `from` become one vector of columns.
  void flip(Matrix<Real> from, Index rows, Matrix<Real> to) const {
    for (Index k = 0; k < depth_; k += lanes) {
      Vec<Real> block[lanes];
      const Index count = std::min<Index>(lanes, depth_ - k);
      if (rows >= lanes && count == lanes) {
        unroll<lanes>([&](auto i) COLA_LAMBDA { block[i()] = load(from[i()] + k); });
      } else {
        unroll<lanes>([&](auto i)
                          COLA_LAMBDA { block[i()] = i() < rows ? load_first(from[i()] + k, count) : Vec<Real>{}; });
      }
      transpose(block);
      unroll<lanes>([&](auto i) COLA_LAMBDA {
        if (i() < count) store(to[k + i()], block[i()]);
      });
    }
  }

  Matrix<Real> source_, tails_;
  Real* panels_ = nullptr;
  Index depth_, width_;
  bool flipped_, in_place_, ready_ = false;
};

}  // namespace cola::COLA_ISA
