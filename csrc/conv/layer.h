// One part's side of a convolution: its input maps, its outputs and its term of the gradient.
#pragma once

#include "conv/kernel.h"
#include "conv/patches.h"
#include "conv/winograd.h"

namespace cola::COLA_ISA::conv {

template <class Real>
class Layer {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;

 public:
  const Kernel<Real>& kernel;
  const Geometry geometry;
  const Index positions;    // of an output map
  const Maps<Real> x;       // the inputs
  Maps<Real> dx;            // the gradient by their passed-down channels
  double* const x_power;    // |x|^2 for each image
  const Matrix<Real> y;     // [images positions, outs], without the bias
  Matrix<Real> gradient;    // like the kernel's weights
  Matrix<Real>* gradients;  // those of all parts

  Layer(Workspace& space, const Kernel<Real>& kernel, const Geometry& geometry, bool learning, int parts)
      : kernel(kernel),
        geometry(geometry),
        positions(geometry.out().positions()),
        x(space, geometry.images, geometry.in),
        x_power(space.take<double>(geometry.images)),
        y(packed_matrix<Real>(space, geometry.images * positions, kernel.outs)),
        gradients(space.take<Matrix<Real>>(parts)),
        convolution_(choose_convolution(space, geometry)) {
    if (geometry.passed_down) dx = {space, geometry.images, {geometry.in.Y, geometry.in.X, geometry.passed_down}};
    if (learning) gradient = packed_matrix<Real>(space, kernel.rows(), kernel.outs);
  }

  void start() { x.clear(geometry.images); }

  // Fills `count` channels of an image's inputs, from `first` on, with the vectors value(position, i). Their lanes past
  // the last channel must be 0. Returns the sum of their squares.
  template <class Value>
  COLA_INLINE double fill(Index image, Index first, Index count, Value value) const {
    V power{};
    x.for_pixels(image, [&](Index position, Real* pixel) COLA_LAMBDA {
      write_out(pixel + first, count, [&](Index i) COLA_LAMBDA {
        const V input = value(position, i);
        power += input * input;
        return input;
      });
    });
    return sum_lanes(power);
  }

  void forward(Index images) {
    if (std::exchange(stale_, false)) convolution_->prepare(kernel.weights);
    convolution_->forward(x, images, y);
  }

  // d is the gradient by y. The kernel must be as it was in `forward`.
  void backward(Index images, Matrix<Real> d) {
    if (geometry.passed_down) dx.clear(images);
    convolution_->backward(x, images, d, gradient, dx);
  }

  Real* bias_gradient() const { return gradient[kernel.rows() - 1]; }

  // The first `active` parts have formed a gradient.
  void update(int part, Index active, const Real* steps, double shrink) {
    kernel.update(part, gradients, active, steps, shrink);
    stale_ = true;
  }

  // The mean of |patch|^2 over one image's positions, without the bias's 1.
  double patch_power(Index image) const { return kTaps * x_power[image] / geometry.in.positions(); }

 private:
  static Convolution<Real>* choose_convolution(Workspace& space, const Geometry& geometry) {
    if constexpr (std::is_same_v<Real, float>) {
      if (WinogradConvolution::pays(geometry)) {
        return new (space.take<WinogradConvolution>(1)) WinogradConvolution(space, geometry);
      }
    }
    return new (space.take<PatchConvolution<Real>>(1)) PatchConvolution<Real>(space, geometry);
  }

  Convolution<Real>* convolution_;
  bool stale_ = true;  // the kernel has changed since the convolution took it
};

}  // namespace cola::COLA_ISA::conv
