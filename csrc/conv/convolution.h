// A 3x3 convolution with padding 1, and its gradients, on the images of one part of a team.
#pragma once

#include "common/product.h"
#include "common/rows.h"
#include "conv/job.h"

namespace cola::COLA_ISA::conv {

using cola::conv::EncoderLayer;
using cola::conv::Job;
using cola::conv::Learnt;

constexpr int kTaps = 9;

struct Shape {
  Index Y, X, channels;

  Index positions() const { return Y * X; }
};

// Maps with the channels last and a border of zeros. Below and to the right, the border reaches to a multiple of 4 and
// one more. A whole vector may be read at any channel.
template <class Real>
class Maps {
 public:
  Shape shape{};

  Maps() = default;
  Maps(Workspace& space, Index count, Shape shape)
      : shape(shape),
        pixel_(shape.channels),
        row_((round_up(shape.X, 4) + 2) * pixel_),
        image_((round_up(shape.Y, 4) + 2) * row_),
        data_(space.take<Real>(count * image_ + kLanes<Real>)) {}

  // y and x start at -1.
  Real* at(Index image, Index y, Index x) const { return data_ + image * image_ + (y + 1) * row_ + (x + 1) * pixel_; }
  Index pixel_stride() const { return pixel_; }
  Index row_stride() const { return row_; }

  void clear(Index count) const { std::fill_n(data_, count * image_ + kLanes<Real>, Real(0)); }

  // Calls each(position, pixel) over one image, row by row.
  template <class Each>
  COLA_INLINE void for_pixels(Index image, Each each) const {
    for (Index y = 0, position = 0, X = shape.X, step = pixel_; y < shape.Y; ++y) {
      Real* pixel = at(image, y, 0);
      for (Index x = 0; x < X; ++x) each(position++, pixel + x * step);
    }
  }

 private:
  Index pixel_ = 0, row_ = 0, image_ = 0;
  Real* data_ = nullptr;
};

struct Geometry {
  Shape in;
  Index out_channels, stride;
  Index passed_down;  // how many of the first input channels need their gradient
  Index images;       // the most in one call

  Shape out() const { return {ceil_div(in.Y, stride), ceil_div(in.X, stride), out_channels}; }
};

// A kernel is [9 in.channels, out_channels], tap after tap. Outputs and their gradients are [images positions,
// out_channels]. The rows of both are padded with zeros to whole vectors.
template <class Real>
class Convolution {
 public:
  // Takes the kernel that the next calls use. It must stay as it is until then.
  virtual void prepare(Matrix<Real> kernel) = 0;

  virtual void forward(const Maps<Real>& x, Index images, Matrix<Real> y) = 0;

  // d is the gradient by y. Writes the gradient by the kernel, and adds that by x's passed-down channels to `dx`.
  virtual void backward(const Maps<Real>& x, Index images, Matrix<Real> d, Matrix<Real> d_kernel,
                        const Maps<Real>& dx) = 0;
};

// Writes [out_channels, 9 passed_down]: the kernel's part that a gradient is passed down through.
template <class Real>
void transpose_kernel(Matrix<Real> kernel, const Geometry& geometry, Matrix<Real> to) {
  const Index count = geometry.passed_down;
  for (Index out = 0; out < geometry.out_channels; ++out) {
    store(to[out] + round_up(kTaps * count, kLanes<Real>) - kLanes<Real>, Vec<Real>{});
    for (int tap = 0; tap < kTaps; ++tap) {
      const Matrix<Real> from = kernel.from(tap * geometry.in.channels, out);
      for (Index in = 0; in < count; ++in) to[out][tap * count + in] = *from[in];
    }
  }
}

}  // namespace cola::COLA_ISA::conv
