// A convolution of any stride as a product with its patches, which are gathered a block at a time and stay in the
// cache.
#pragma once

#include "conv/convolution.h"

namespace cola::COLA_ISA::conv {

template <class Real>
class PatchConvolution final : public Convolution<Real> {
 public:
  PatchConvolution(Workspace& space, const Geometry& geometry)
      : geometry_(geometry),
        depth_(kTaps * geometry.in.channels),
        patches_(space.matrix<Real>(kBlock, depth_ + kLanes<Real>)),
        transposed_(space.matrix<Real>(geometry.out_channels, kTaps * geometry.passed_down)) {}

  void prepare(Matrix<Real> kernel) override { kernel_ = kernel; }

  void forward(const Maps<Real>& x, Index images, Matrix<Real> y) override {
    for (Index first = 0, end = images * geometry_.out().positions(); first < end; first += kBlock) {
      const Index count = std::min(kBlock, end - first);
      gather(x, first, count);
      product(plain(patches_), kernel_, y.from(first), count, geometry_.out_channels, depth_, Mode::assign);
    }
  }

  void backward(const Maps<Real>& x, Index images, Matrix<Real> d, Matrix<Real> d_kernel,
                const Maps<Real>& dx) override {
    const Index outs = geometry_.out_channels, passed = kTaps * geometry_.passed_down;
    if (passed) transpose_kernel(kernel_, geometry_, transposed_);
    for (Index first = 0, end = images * geometry_.out().positions(); first < end; first += kBlock) {
      const Index count = std::min(kBlock, end - first);
      gather(x, first, count);
      product(transposed(patches_), d.from(first), d_kernel, depth_, outs, count, first ? Mode::add : Mode::assign);
      if (!passed) continue;
      product(plain(d.from(first)), transposed_, patches_, count, passed, outs, Mode::assign);
      scatter(dx, first, count);
    }
  }

 private:
  static constexpr Index kBlock = 96;  // patches

  // Calls each(patch, top left pixel) for `count` patches from `first` on.
  template <class Each>
  COLA_INLINE void for_patches(const Maps<Real>& maps, Index first, Index count, Each each) const {
    const Shape out = geometry_.out();
    const Index stride = geometry_.stride, step = stride * maps.pixel_stride();
    const Matrix<Real> patches = patches_;
    Index image = first / out.positions(), y = first / out.X % out.Y, x = first % out.X;
    for (Index n = 0; n < count; x = 0) {
      Real* corner = maps.at(image, stride * y - 1, stride * x - 1);
      for (const Index end = std::min(count, n + out.X - x); n < end; corner += step) each(patches[n++], corner);
      if (++y < out.Y) continue;
      y = 0;
      ++image;
    }
  }

  // A patch is three runs of three pixels. Each run's last vector reaches into the next, which then overwrites it.
  void gather(const Maps<Real>& x, Index first, Index count) const {
    const Index run = 3 * geometry_.in.channels, down = x.row_stride();
    for_patches(x, first, count, [&](Real* patch, const Real* corner) COLA_LAMBDA {
      if (run <= kLanes<Real>) {
        return unroll<3>([&](auto row) COLA_LAMBDA { store(patch + row() * run, load(corner + row() * down)); });
      }
      for (int row = 0; row < 3; ++row) {
        for (Index i = 0; i < run; i += kLanes<Real>) {
          store(patch + row * run + i, load(corner + row * down + i));
          asm("");  // or the compiler calls memcpy
        }
      }
    });
  }

  void scatter(const Maps<Real>& dx, Index first, Index count) const {
    const Index run = 3 * geometry_.passed_down, down = dx.row_stride();
    for_patches(dx, first, count, [&](const Real* patch, Real* corner) COLA_LAMBDA {
      for (int row = 0; row < 3; ++row) {
        Real* to = corner + row * down;
        const Real* from = patch + row * run;
        sweep<Real>(run,
                    [&](Index i, auto access) COLA_LAMBDA { access.put(to + i, access.get(to + i) + load(from + i)); });
      }
    });
  }

  Geometry geometry_;
  Index depth_;
  Matrix<Real> patches_, transposed_, kernel_;
};

}  // namespace cola::COLA_ISA::conv
