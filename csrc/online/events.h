// Products with a matrix that is mostly zeros, such as spikes.
#pragma once

#include "common/product.h"

namespace cola::COLA_ISA {

// Where z is not zero, row by row.
template <class Real>
class Events {
 public:
  Events() = default;
  Events(Workspace& space, Index rows, Index columns)
      : ends_(space.take<Index>(rows)), columns_(space.take<std::int32_t>(most(rows, columns) + columns + 32)) {}

  // False where there are so many that the dense product is faster. The rows of z are padded with zeros.
  bool find(Matrix<Real> z, Index rows, Index columns) {
    z_ = z;
    rows_ = rows;
    std::int32_t* next = columns_;
    for (Index b = 0; b < rows; ++b) {
      for (Index j = 0; j < columns; j += kLanes<Real>) next = append(nonzero_lanes(load(z[b] + j)), j, next);
      ends_[b] = next - columns_;
      if (ends_[b] > most(rows, columns)) return false;
    }
    return true;
  }

  // x = scale z weights, for a panel of weights that is `width` wide.
  void gather(Matrix<Real> weights, Matrix<Real> x, Index width, Real scale) const {
    for_each_row(width, [&](auto vectors, Index b, const std::int32_t* j, const std::int32_t* end) COLA_LAMBDA {
      constexpr int count = decltype(vectors)::value;
      const Real* z = z_[b];
      Vec<Real> even[count] = {}, odd[count] = {};
      const auto add = [&](Vec<Real>* sum, Index row) COLA_LAMBDA {
        unroll<count>([&](auto v) COLA_LAMBDA { sum[v()] += z[row] * load(weights[row] + v() * kLanes<Real>); });
      };
      for (; j + 1 < end; j += 2) {
        add(even, j[0]);
        add(odd, j[1]);
      }
      if (j < end) add(even, *j);
      unroll<count>([&](auto v) COLA_LAMBDA { store(x[b] + v() * kLanes<Real>, scale * (even[v()] + odd[v()])); });
    });
  }

  // weights += z^T d.
  void scatter(Matrix<Real> weights, Matrix<Real> d, Index width) const {
    for_each_row(width, [&](auto vectors, Index b, const std::int32_t* j, const std::int32_t* end) COLA_LAMBDA {
      constexpr int count = decltype(vectors)::value;
      const Real* z = z_[b];
      Vec<Real> change[count];
      unroll<count>([&](auto v) COLA_LAMBDA { change[v()] = load(d[b] + v() * kLanes<Real>); });
      for (; j < end; ++j) {
        const Real value = z[*j];
        Real* row = weights[*j];
        unroll<count>([&](auto v) COLA_LAMBDA {
          store(row + v() * kLanes<Real>, load(row + v() * kLanes<Real>) + value * change[v()]);
        });
      }
    });
  }

 private:
  static constexpr int kMostVectors = 4;  // in a panel: a register tile, or one vector for each gate

  static Index most(Index rows, Index columns) { return rows * columns * 3 / 10; }

  // Writes `first` + i for each set bit i. May write a vector's worth past the end that it returns.
  COLA_INLINE static std::int32_t* append(unsigned bits, Index first, std::int32_t* to) {
#if defined(__AVX512F__)
    _mm512_storeu_si512(to, _mm512_maskz_compress_epi32(bits, (__m512i)(lane_index<float>() + std::int32_t(first))));
    return to + __builtin_popcount(bits);
#else
    // Without a branch on the bits, which the processor could not predict.
    unroll<kLanes<Real> >([&](auto i) COLA_LAMBDA {
      *to = first + i();
      to += bits >> i() & 1;
    });
    return to;
#endif
  }

  template <class Each>
  COLA_INLINE void for_each_row(Index width, Each each) const {
    unroll<kMostVectors>([&](auto i) COLA_LAMBDA {
      if (ceil_div(width, kLanes<Real>) != i() + 1) return;
      for (Index b = 0; b < rows_; ++b) {
        each(std::integral_constant<int, decltype(i)::value + 1>(), b, columns_ + (b ? ends_[b - 1] : 0),
             columns_ + ends_[b]);
      }
    });
  }

  Matrix<Real> z_;
  Index rows_ = 0;
  Index* ends_ = nullptr;
  std::int32_t* columns_ = nullptr;
};

}  // namespace cola::COLA_ISA
