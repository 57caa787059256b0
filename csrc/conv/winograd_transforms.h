// The transforms of Winograd's F(4x4, 3x3).
//
// A tile of 4x4 outputs is A^T [(G k G^T) * (B^T x B)] A, for the 6x6 inputs x around it. Summed over the channels,
// each of the 36 elementwise products becomes a matrix product. The gradients apply the transposed transforms in
// reverse. The interpolation points 0, +-a, +-b and infinity, with a b = 1, round less than the usual +-1 and +-2.
#pragma once

#include <array>

#include "common/workspace.h"

namespace cola::COLA_ISA::conv::winograd {

template <int N>
using Line = std::array<Vec<float>, N>;

constexpr float a = 0.70710678118654752f, b = 1.41421356237309505f, a2 = 0.5f, b2 = 2;
constexpr float per_a = 1 / (2 * a2 * (a2 - b2)), per_b = 1 / (2 * b2 * (b2 - a2));

// Each transform maps a line of `in` vectors to one of `out`.
struct Input {  // B^T
  static constexpr int in = 6, out = 6;
  static COLA_INLINE Line<6> of(const Line<6>& x) {
    const auto even_a = x[4] - b2 * x[2], odd_a = x[3] - b2 * x[1];
    const auto even_b = x[4] - a2 * x[2], odd_b = x[3] - a2 * x[1];
    return {
        x[0] - (a2 + b2) * x[2] + x[4], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b,
        x[1] - (a2 + b2) * x[3] + x[5]};
  }
};

struct InputGradient {  // B
  static constexpr int in = 6, out = 6;
  static COLA_INLINE Line<6> of(const Line<6>& v) {
    const auto even_a = v[1] + v[2], odd_a = a * (v[1] - v[2]), even_b = v[3] + v[4], odd_b = b * (v[3] - v[4]);
    return {v[0],
            v[5] - b2 * odd_a - a2 * odd_b,
            -(a2 + b2) * v[0] - b2 * even_a - a2 * even_b,
            odd_a + odd_b - (a2 + b2) * v[5],
            v[0] + even_a + even_b,
            v[5]};
  }
};

struct Output {  // A^T
  static constexpr int in = 6, out = 4;
  static COLA_INLINE Line<4> of(const Line<6>& m) {
    const auto even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, a * odd_a + b * odd_b, a2 * even_a + b2 * even_b,
            m[5] + a2 * a * odd_a + b2 * b * odd_b};
  }
};

struct OutputGradient {  // A
  static constexpr int in = 4, out = 6;
  static COLA_INLINE Line<6> of(const Line<4>& d) {
    const auto even_a = d[0] + a2 * d[2], odd_a = d[1] + a2 * d[3];
    const auto even_b = d[0] + b2 * d[2], odd_b = d[1] + b2 * d[3];
    return {d[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, d[3]};
  }
};

struct Kernel {  // G
  static constexpr int in = 3, out = 6;
  static COLA_INLINE Line<6> of(const Line<3>& k) {
    const auto even_a = per_a * (k[0] + a2 * k[2]), even_b = per_b * (k[0] + b2 * k[2]);
    return {k[0],
            even_a + per_a * a * k[1],
            even_a - per_a * a * k[1],
            even_b + per_b * b * k[1],
            even_b - per_b * b * k[1],
            k[2]};
  }
};

struct KernelGradient {  // G^T
  static constexpr int in = 6, out = 3;
  static COLA_INLINE Line<3> of(const Line<6>& u) {
    const auto even_a = per_a * (u[1] + u[2]), even_b = per_b * (u[3] + u[4]);
    return {u[0] + even_a + even_b, per_a * a * (u[1] - u[2]) + per_b * b * (u[3] - u[4]),
            u[5] + a2 * even_a + b2 * even_b};
  }
};

// A square of vectors, `across` floats apart in a row and `down` in a column.
struct Square {
  float* data;
  Index down, across;
};

// Transforms a square's columns and then its rows, for each vector of `channels`.
template <class Transform>
__attribute__((noinline)) void transform(Square from, Square to, Index channels) {
  constexpr int in = Transform::in, out = Transform::out;
  for (Index c = 0; c < channels; c += kLanes<float>) {
    Line<in> rows[out];
    unroll<in>([&](auto j) COLA_LAMBDA {
      const float* top = from.data + c + j() * from.across;
      Line<in> column;
      unroll<in>([&](auto i) COLA_LAMBDA { column[i()] = load(top + i() * from.down); });
      const Line<out> moved = Transform::of(column);
      unroll<out>([&](auto i) COLA_LAMBDA { rows[i()][j()] = moved[i()]; });
    });
    unroll<out>([&](auto i) COLA_LAMBDA {
      float* left = to.data + c + i() * to.down;
      const Line<out> moved = Transform::of(rows[i()]);
      unroll<out>([&](auto j) COLA_LAMBDA { store(left + j() * to.across, moved[j()]); });
    });
  }
}

// One matrix for each of the 36 points.
class Points {
 public:
  static constexpr int kCount = 36;

  // By row, a row's 36 points lie side by side, which suits the transforms. By point, each matrix is compact.
  enum Order { kByRow, kByPoint };

  Points(Workspace& space, Index rows, Index columns, Order order) {
    const bool by_row = order == kByRow;
    const Index width = round_up(columns, kLanes<float>);
    const Matrix<float> all =
        by_row ? space.matrix<float>(rows, kCount * width) : space.matrix<float>(kCount, rows * width);
    data_ = all.data;
    row_stride_ = by_row ? all.stride : width;
    point_stride_ = by_row ? width : all.stride;
  }

  Matrix<float> operator[](int point) const { return {data_ + point * point_stride_, row_stride_}; }
  Square square(Index row) const { return {data_ + row * row_stride_, 6 * point_stride_, point_stride_}; }

 private:
  float* data_;
  Index row_stride_, point_stride_;
};

}  // namespace cola::COLA_ISA::conv::winograd
