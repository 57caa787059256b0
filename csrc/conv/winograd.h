// A convolution of stride 1 by Winograd's method, with a quarter of the multiplications. It takes a block of tiles at a
// time. It serves float32 alone, which keeps the build short.
#pragma once

#include "conv/convolution.h"
#include "conv/winograd_transforms.h"

namespace cola::COLA_ISA::conv {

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
        kernel_points_(space, ins_, outs_, Points::kByPoint),
        kernel_gradient_(space, ins_, outs_, Points::kByPoint),
        transposed_points_(space, outs_, passed_, Points::kByPoint),
        inputs_(space, std::min(kBlock, geometry.images * tiles_in(geometry.in)), ins_, Points::kByRow),
        outputs_(space, std::min(kBlock, geometry.images * tiles_in(geometry.in)), outs_, Points::kByRow),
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
  static constexpr Index kBlock = 72;  // tiles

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
