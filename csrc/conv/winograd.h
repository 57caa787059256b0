// A convolution of stride 1 by Winograd's F(4x4, 3x3), with a quarter of the multiplications.
//
// A tile of 4x4 outputs is A^T [(G k G^T) * (B^T x B)] A, for the 6x6 inputs x around it. Summed over the channels,
// each of the 36 elementwise products becomes a matrix product. The gradients apply the transposed transforms in
// reverse. The interpolation points 0, +-a, +-b and infinity, with a b = 1, round less than the usual +-1 and +-2.
#pragma once

#include <array>

#include "conv/convolution.h"

namespace cola::COLA_ISA::conv {

namespace winograd {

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

  Points(Workspace& space, Index rows, Index columns)
      : stride_(round_up(columns, kLanes<float>)), all_(space.matrix<float>(kCount, rows * stride_)) {}

  Matrix<float> operator[](int point) const { return {all_[point], stride_}; }
  Square square(Index row) const { return {all_[0] + row * stride_, 6 * all_.stride, all_.stride}; }

 private:
  Index stride_;
  Matrix<float> all_;
};

}  // namespace winograd

class WinogradConvolution final : public Convolution<float> {
  using Points = winograd::Points;
  using Square = winograd::Square;

 public:
  // With few tiles, transforming the kernel costs more than it saves. So does a tile that is mostly empty.
  static bool pays(const Geometry& geometry) {
    const Index tiles = tiles_in(geometry.in);
    return geometry.stride == 1 && geometry.images * (kTaps * geometry.in.positions() - 60 * tiles) > 400 &&
           geometry.in.channels >= 6;
  }

  WinogradConvolution(Workspace& space, const Geometry& geometry)
      : geometry_(geometry),
        ins_(geometry.in.channels),
        outs_(geometry.out_channels),
        passed_(geometry.passed_down),
        kernel_points_(space, ins_, outs_),
        kernel_gradient_(space, ins_, outs_),
        transposed_points_(space, outs_, passed_),
        inputs_(space, std::min(kBlock, geometry.images * tiles_in(geometry.in)), ins_),
        outputs_(space, std::min(kBlock, geometry.images * tiles_in(geometry.in)), outs_),
        transposed_(space.matrix<float>(outs_, kTaps * passed_ + kLanes<float>)),
        tile_(space.matrix<float>(36, std::max(outs_, passed_))) {}

  void prepare(Matrix<float> kernel) override {
    kernel_ = kernel;
    for (Index in = 0; in < ins_; ++in) {
      winograd::transform<winograd::Kernel>(taps(kernel, in), kernel_points_.square(in), outs_);
    }
  }

  void forward(const Maps<float>& x, Index images, Matrix<float> y) override {
    for (Index block = 0, blocks = blocks_in(images); block < blocks; ++block) {
      const Range tiles = share_of(images * tiles_in(geometry_.in), block, blocks);
      transform_inputs(x, tiles);
      for (int point = 0; point < Points::kCount; ++point) {
        product(plain(inputs_[point]), kernel_points_[point], outputs_[point], tiles.size(), outs_, ins_, Mode::assign);
      }
      for (Index n = 0; n < tiles.size(); ++n) {
        const Tile tile = tile_at(tiles.first + n);
        winograd::transform<winograd::Output>(outputs_.square(n), tile.is_whole() ? square(y, tile) : spare(), outs_);
        if (!tile.is_whole()) copy_inside(tile, spare(), square(y, tile));
      }
    }
  }

  void backward(const Maps<float>& x, Index images, Matrix<float> d, Matrix<float> d_kernel,
                const Maps<float>& dx) override {
    if (passed_) prepare_transposed();
    for (Index block = 0, blocks = blocks_in(images); block < blocks; ++block) {
      const Range tiles = share_of(images * tiles_in(geometry_.in), block, blocks);
      transform_inputs(x, tiles);
      transform_gradient(d, tiles);
      for (int point = 0; point < Points::kCount; ++point) {
        product(transposed(inputs_[point]), outputs_[point], kernel_gradient_[point], ins_, outs_, tiles.size(),
                block ? Mode::add : Mode::assign);
        if (!passed_) continue;
        // The inputs have been used, and make room for their gradient.
        product(plain(outputs_[point]), transposed_points_[point], inputs_[point], tiles.size(), passed_, outs_,
                Mode::assign);
      }
      if (passed_) pass_down(dx, tiles);
    }
    for (Index in = 0; in < ins_; ++in) {
      winograd::transform<winograd::KernelGradient>(kernel_gradient_.square(in), taps(d_kernel, in), outs_);
    }
  }

 private:
  static constexpr Index kBlock = 36;  // tiles

  struct Tile {
    Index image, y, x, height, width;

    bool is_whole() const { return height == 4 && width == 4; }
  };

  static Index tiles_in(Shape shape) { return ceil_div(shape.Y, 4) * ceil_div(shape.X, 4); }
  Index blocks_in(Index images) const { return ceil_div(images * tiles_in(geometry_.in), kBlock); }

  Tile tile_at(Index index) const {
    const Shape& shape = geometry_.in;
    const Index across = ceil_div(shape.X, 4), within = index % tiles_in(shape);
    const Index y = within / across * 4, x = within % across * 4;
    return {index / tiles_in(shape), y, x, std::min<Index>(shape.Y - y, 4), std::min<Index>(shape.X - x, 4)};
  }

  Square taps(Matrix<float> kernel, Index in) const {
    return {kernel[in], 3 * ins_ * kernel.stride, ins_ * kernel.stride};
  }

  Square square(Matrix<float> maps, const Tile& tile) const {
    const Shape& shape = geometry_.in;
    return {maps[(tile.image * shape.Y + tile.y) * shape.X + tile.x], shape.X * maps.stride, maps.stride};
  }

  Square spare() const { return {tile_.data, 6 * tile_.stride, tile_.stride}; }

  // Copies those outputs of a tile that lie inside the map.
  void copy_inside(const Tile& tile, Square from, Square to) const {
    for (Index i = 0; i < tile.height; ++i) {
      for (Index j = 0; j < tile.width; ++j) {
        copy_in(from.data + i * from.down + j * from.across, round_up(outs_, kLanes<float>),
                to.data + i * to.down + j * to.across);
      }
    }
  }

  void transform_inputs(const Maps<float>& x, Range tiles) const {
    for (Index n = 0; n < tiles.size(); ++n) {
      const Tile tile = tile_at(tiles.first + n);
      const Square around{x.at(tile.image, tile.y - 1, tile.x - 1), x.row_stride(), x.pixel_stride()};
      winograd::transform<winograd::Input>(around, inputs_.square(n), ins_);
    }
  }

  void transform_gradient(Matrix<float> d, Range tiles) const {
    for (Index n = 0; n < tiles.size(); ++n) {
      const Tile tile = tile_at(tiles.first + n);
      if (!tile.is_whole()) {
        for (int i = 0; i < 16; ++i) fill_padded(tile_[i / 4 * 6 + i % 4], outs_, 0.f);
        copy_inside(tile, square(d, tile), spare());
      }
      winograd::transform<winograd::OutputGradient>(tile.is_whole() ? square(d, tile) : spare(), outputs_.square(n),
                                                    outs_);
    }
  }

  // The lanes past a tap's last channel hold the next tap's first ones. pass_down leaves their results out.
  void prepare_transposed() const {
    transpose_kernel(kernel_, geometry_, transposed_);
    for (Index out = 0; out < outs_; ++out) {
      winograd::transform<winograd::Kernel>({transposed_[out], 3 * passed_, passed_}, transposed_points_.square(out),
                                            passed_);
    }
  }

  void pass_down(const Maps<float>& dx, Range tiles) const {
    for (Index n = 0; n < tiles.size(); ++n) {
      const Tile tile = tile_at(tiles.first + n);
      winograd::transform<winograd::InputGradient>(inputs_.square(n), spare(), passed_);
      for (int i = 0; i < 6; ++i) {
        for (int j = 0; j < 6; ++j) {
          float* to = dx.at(tile.image, tile.y + i - 1, tile.x + j - 1);
          const float* from = tile_[6 * i + j];
          sweep<float>(passed_, [&](Index c, auto access)
                                    COLA_LAMBDA { access.put(to + c, access.get(to + c) + load(from + c)); });
        }
      }
    }
  }

  Geometry geometry_;
  Index ins_, outs_, passed_;
  Points kernel_points_, kernel_gradient_, transposed_points_, inputs_, outputs_;
  Matrix<float> transposed_, tile_, kernel_;
};

}  // namespace cola::COLA_ISA::conv
