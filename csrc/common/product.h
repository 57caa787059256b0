// Register-tiled matrix products for operands that are already in the cache. They pack nothing.
#pragma once

#include <algorithm>

#include "common/simd.h"
#include "common/workspace.h"

namespace cola::COLA_ISA {

// The widest tile, in vectors. The right operand is fastest when stored in panels of this width.
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;

enum class Mode { assign, add };

// A left operand, whose element (i, k) is at data[i * down + k * across].
template <class Real>
struct Left {
  const Real* data;
  Index down, across;
};

template <class Real>
Left<Real> plain(Matrix<Real> m) {
  return {m.data, m.stride, 1};
}

template <class Real>
Left<Real> transposed(Matrix<Real> m) {
  return {m.data, 1, m.stride};
}

// The tiles are many, and plain loops compile in half the time of `unroll`.
#define COLA_UNROLL _Pragma("GCC unroll 16")

namespace tiles {

constexpr int most_rows(int vectors) { return vectors * 8 <= kRegisters / 2 ? 8 : 6; }

template <class Real>
struct Operands {
  Left<Real> a;
  Matrix<Real> b, c;
  Index depth;
  Real scale;
  Mode mode;
};

// Runs `count` tiles, one below the other, from row `first`. Sums start at 0 and meet c once: adding small terms to
// c one by one would round them away.
template <int Rows, int Vectors, class Real>
__attribute__((noinline)) void run(const Operands<Real>& operands, Index first, Index count) {
  constexpr int lanes = kLanes<Real>;
  constexpr int chains = Rows * Vectors <= 4 ? 2 : 1;  // enough independent sums to hide the multiply-add's latency
  const Index down = operands.a.down, across = operands.a.across, b_stride = operands.b.stride;
  const bool c_is_far = operands.mode == Mode::add && count * Rows > 512;  // part of weights that outgrow the cache
  for (Index row = first; count--; row += Rows) {
    Vec<Real> sum[chains][Rows][Vectors];
    COLA_UNROLL for (int i = 0; i < chains * Rows; ++i) {
      COLA_UNROLL for (int v = 0; v < Vectors; ++v) sum[i / Rows][i % Rows][v] = Vec<Real>{};
    }
    const Real *a = operands.a.data + row * down, *b = operands.b.data;
    if (c_is_far) {
      COLA_UNROLL for (int r = 0; r < Rows; ++r) {
        COLA_UNROLL for (int v = 0; v < Vectors; ++v) __builtin_prefetch(operands.c[row + Rows + r] + v * lanes);
      }
    }
    const auto step = [&](int chain) COLA_LAMBDA {
      Vec<Real> right[Vectors];
      COLA_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * lanes);
      COLA_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec<Real> left = splat(a[r * down]);
        COLA_UNROLL for (int v = 0; v < Vectors; ++v) sum[chain][r][v] += left * right[v];
      }
      a += across;
      b += b_stride;
    };
    for (Index k = operands.depth / chains; k; --k) {
      step(0);
      if constexpr (chains == 2) step(1);
    }
    if (operands.depth % chains) step(0);

    const Vec<Real> scale = splat(operands.scale);
    const auto finish = [&](auto combine) COLA_LAMBDA {
      Real* c = operands.c[row];
      const Index c_stride = operands.c.stride;
      COLA_UNROLL for (int r = 0; r < Rows; ++r) {
        COLA_UNROLL for (int v = 0; v < Vectors; ++v) {
          Vec<Real> total = sum[0][r][v];
          if constexpr (chains == 2) total += sum[1][r][v];
          store(c + v * lanes, combine(total, c + v * lanes));
        }
        c += c_stride;
      }
    };
    if (operands.mode == Mode::assign) {
      finish([&](Vec<Real> total, const Real*) COLA_LAMBDA { return scale * total; });
    } else if (operands.scale == 1) {  // some processors add beside their multiply-adds at no cost
      finish([&](Vec<Real> total, const Real* c) COLA_LAMBDA { return total + load(c); });
    } else {
      finish([&](Vec<Real> total, const Real* c) COLA_LAMBDA { return scale * total + load(c); });
    }
  }
}

// Cuts the rows into tiles of two neighbouring heights, so that no thin tile is left over.
template <int Vectors, class Real>
COLA_INLINE void run_column(const Operands<Real>& operands, Index rows) {
  const unsigned count = ceil_div(rows, most_rows(Vectors)), height = unsigned(rows) / count;
  const Index taller = rows - Index(height) * count;
  unroll<most_rows(Vectors)>([&](auto i) COLA_LAMBDA {
    constexpr unsigned own = decltype(i)::value + 1;
    if (own == height) run<own, Vectors>(operands, 0, count - taller);
    if (own == height + 1 && taller) run<own, Vectors>(operands, (count - taller) * height, taller);
  });
}

template <int Distance, int Lanes, bool Crossed>
struct Merge {
  static constexpr int at(int lane) { return (Crossed ? lane ^ Distance : lane) + (lane & Distance ? Lanes : 0); }
};

// Lane i of the result is the sum over all lanes of x[i], for i < Count.
template <int Count, int Distance = 1, class V>
COLA_INLINE V sum_each(const V* x) {
  constexpr int lanes = kLanes<ElementOf<V>>;
  if constexpr (Count == 1) {
    return fold_lanes<Distance>(x[0], [](V a, V b) COLA_LAMBDA { return a + b; });
  } else {
    V merged[Count / 2];
    unroll<Count / 2>([&](auto i) COLA_LAMBDA {
      const V a = x[2 * i()], b = x[2 * i() + 1];
      merged[i()] = shuffle<Merge<Distance, lanes, false>>(a, b) + shuffle<Merge<Distance, lanes, true>>(a, b);
    });
    return sum_each<Count / 2, 2 * Distance>(merged);
  }
}

template <int Rows, class Real>
COLA_INLINE void run_dots(Matrix<Real> a, Matrix<Real> b, Matrix<Real> c, Index columns, Index depth, Mode mode) {
  constexpr int width = 4, count = Rows * width, group = std::min(count, kLanes<Real>);
  for (Index j = 0; j < columns; j += width) {
    const Real* right[width];
    unroll<width>([&](auto n) COLA_LAMBDA { right[n()] = b[std::min(j + n(), columns - 1)]; });
    Vec<Real> sum[count];
    unroll<count>([&](auto i) COLA_LAMBDA { sum[i()] = Vec<Real>{}; });
    for (Index k = 0; k < depth; k += kLanes<Real>) {
      unroll<count>([&](auto i) COLA_LAMBDA { sum[i()] += load(a[i() / width] + k) * load(right[i() % width] + k); });
    }
    Real totals[count + kLanes<Real>];
    unroll<count / group>([&](auto g) COLA_LAMBDA { store(totals + g() * group, sum_each<group>(sum + g() * group)); });

    typedef Real Four __attribute__((vector_size(width * sizeof(Real)), aligned(sizeof(Real))));
    const Four wanted = {1, Real(j + 1 < columns), Real(j + 2 < columns), Real(j + 3 < columns)};
    unroll<Rows>([&](auto r) COLA_LAMBDA {
      Four& out = *reinterpret_cast<Four*>(c[r()] + j);
      const Four total = wanted * *reinterpret_cast<const Four*>(totals + r() * width);
      out = mode == Mode::add ? out + total : total;
    });
  }
}

}  // namespace tiles

// c (+)= scale a b, for a [rows, depth] and b [depth, columns]. The rows of b and c are padded to whole vectors.
template <class Real>
void product(Left<Real> a, Matrix<Real> b, Matrix<Real> c, Index rows, Index columns, Index depth, Mode mode,
             Real scale = 1) {
  tiles::Operands<Real> operands{a, b, c, depth, scale, mode};
  for (Index left = rows ? ceil_div(columns, kLanes<Real>) : 0; left;) {
    const Index vectors = left == kTileVectors + 1 ? ceil_div(left, 2) : std::min<Index>(left, kTileVectors);
    unroll<kTileVectors>([&](auto i) COLA_LAMBDA {
      if (vectors == i() + 1) tiles::run_column<decltype(i)::value + 1>(operands, rows);
    });
    operands.b.data += vectors * kLanes<Real>;
    operands.c.data += vectors * kLanes<Real>;
    left -= vectors;
  }
}

// c (+)= a b^T, for a [rows, depth] and b [columns, depth], whose rows are padded with zeros to whole vectors. The
// rows of c are padded to a multiple of 4, and that padding gets zeros.
template <class Real>
void dot_products(Matrix<Real> a, Matrix<Real> b, Matrix<Real> c, Index rows, Index columns, Index depth, Mode mode) {
  constexpr int height = kRegisters / 8;
  constexpr Index kBlock = 64;  // rows of b that stay in the cache while those of a go by
  for (Index j = 0; j < columns; j += kBlock) {
    const Index count = std::min(kBlock, columns - j);
    Index i = 0;
    for (; i + height <= rows; i += height)
      tiles::run_dots<height>(a.from(i), b.from(j), c.from(i, j), count, depth, mode);
    for (; i < rows; ++i) tiles::run_dots<1>(a.from(i), b.from(j), c.from(i, j), count, depth, mode);
  }
}

// kernels/product.cpp compiles the tiles once for all kernels.
extern template void product(Left<float>, Matrix<float>, Matrix<float>, Index, Index, Index, Mode, float);
extern template void product(Left<double>, Matrix<double>, Matrix<double>, Index, Index, Index, Mode, double);

}  // namespace cola::COLA_ISA
