// One part's pass through the built-in encoder: convolutions of stride 2, each followed by a ReLU.
#pragma once

#include "conv/layer.h"
#include "conv/seat.h"
#include "online/step_size.h"

namespace cola::COLA_ISA::conv {

// The scored steps at which a row has shown its present image: one for a frame, and up to T for a still.
template <class Real>
struct Showing {
  Index steps = 0;
  double rate = 0, shrink = 1;  // the sum of the rates, and the product of the weight decay's factors
  Real* unit_steps;             // [H], summed
  double* w;                    // [B], summed
};

template <class Real>
class Encoder {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;

 public:
  // `layers` has the encoder's and then the one that reads its features.
  Encoder(Workspace& space, const Job& job, Seat seat, Layer<Real>* layers)
      : job_(job),
        seat_(seat),
        depth_(job.encoder.size()),
        layers_(layers),
        norms_(space.take<Norms>(depth_)),
        line_(space.take<Real>(job.images.shape[4])) {
    for (Index l = 0; l < depth_; ++l) {
      for (Real** row : {&norms_[l].signal, &norms_[l].own_signal, &norms_[l].steps})
        *row = space.take<Real>(layers[l].kernel.outs);
    }
  }

  void start() {
    for (Index l = 0; l < depth_; ++l) {
      const Real* saved = job_.encoder[l].norms.at<Real>();
      norms_[l].mass = saved[0];
      norms_[l].pre = saved[1];
      copy_in(saved + 2, layers_[l].kernel.outs, norms_[l].signal);
    }
  }

  // Puts the features of the first `images` at step t into the last layer's inputs.
  void forward(Index t, const Index* order, Index images) {
    for (Index image = 0; image < images; ++image) read_image(job_.images[t][order[seat_.row(image)]], image);
    for (Index l = 0; l < depth_; ++l) {
      Layer<Real>&layer = layers_[l], &next = layers_[l + 1];
      layer.forward(images);
      const Real* bias = layer.kernel.bias();
      for (Index image = 0; image < images; ++image) {
        const Matrix<Real> y = layer.y.from(image * layer.positions);
        next.x_power[image] = next.fill(image, 0, layer.kernel.outs, [&](Index position, Index i) COLA_LAMBDA {
          return vmax(V{}, load(y[position] + i) + load(bias + i));
        });
      }
    }
  }

  bool saw_bad_input() const { return !peak_.within(kLimit); }

  // From the gradient by the features, in the last layer's dx, to those by the kernels and by the images.
  void backward(Index t, const Index* order, Index images, const Showing<Real>& showing) {
    for (Index l = depth_ - 1; l >= 0 && layers_[l + 1].geometry.passed_down; --l) {
      pass_through_relu(l, images, showing);
      layers_[l].backward(images, layers_[l].y);
    }
    for (Index image = 0; job_.input_grad && image < images; ++image) {
      const Index channels = job_.images.shape[2], positions = layers_[0].geometry.in.positions();
      Real* grad = job_.input_grad.at<Real>(t, order[seat_.row(image)]);
      layers_[0].dx.for_pixels(image, [&](Index position, const Real* pixel) {
        for (Index c = 0; c < channels; ++c) grad[c * positions + position] = pixel[c];
      });
    }
  }

  // Each layer learns the mean signal of the showing. encoder_of(p) is part p's encoder; the first `active` have rows.
  template <class EncoderOf>
  void update(EncoderOf encoder_of, Index active, Index scored_rows, const Showing<Real>& showing) {
    const double rate = job_.encoder_lr_ratio * showing.rate / showing.steps;
    for (Index l = 0; l < depth_; ++l) {
      Layer<Real>& layer = layers_[l];
      Norms& norms = norms_[l];
      if (!layer.kernel.trained) continue;
      UnitSteps<Real> steps{false, Real(rate / scored_rows / showing.steps), 0, 0};
      if (job_.head.design.update == Update::normalized) {
        double pre = scored_rows;
        for (int p = 0; p < active; ++p) pre += encoder_of(p).norms_[l].own_pre;
        norms.mass = move_norm(norms.mass, 1.0);
        norms.pre = move_norm(norms.pre, pre / scored_rows);
        const double power = std::max(norms.pre / norms.mass, kSurgeShare * pre / scored_rows);
        const double count = double(scored_rows) * layer.positions;
        const double common = rate / (std::sqrt(count) * power * showing.steps);
        steps = {true, Real(common), Real(1 / count), Real(1 / norms.mass)};
      }
      for (Index i = 0; i < layer.kernel.outs; i += lanes) {
        V power{};
        for (int p = 0; p < active; ++p) power += load(encoder_of(p).norms_[l].own_signal + i);
        store(norms.steps + i, steps(norms.signal + i, power));
      }
      layer.update(seat_.part, active, norms.steps, 1 - job_.head.model.settings.weight_decay * rate);
    }
  }

  void show_norms(Peak<Real>& peak) const {
    for (Index l = 0; l < depth_; ++l) {
      peak.see(splat(Real(norms_[l].pre)));
      peak.see(norms_[l].signal, layers_[l].kernel.outs);
    }
  }

  void store_norms() const {
    for (Index l = 0; l < depth_; ++l) {
      Real* saved = job_.encoder[l].norms.at<Real>();
      saved[0] = norms_[l].mass;
      saved[1] = norms_[l].pre;
      copy_out(norms_[l].signal, layers_[l].kernel.outs, saved + 2);
    }
  }

 private:
  struct Norms {
    double mass, pre, own_pre;  // `own`: the sum over this part's scored rows, which the other parts read
    Real *signal, *own_signal, *steps;
  };

  // `given` is [C, Y, X].
  void read_image(const Array& given, Index image) {
    const Maps<Real>& x = layers_[0].x;
    const Index X = given.shape[2], stride = x.pixel_stride();
    Peak<Real> peak = peak_;
    V power{};
    for (Index y = 0; y < given.shape[1]; ++y) {
      for (Index c = 0; c < given.shape[0]; ++c) {
        read_in(given, given.at<char>(c, y), X, line_, [&](V values) COLA_LAMBDA {
          peak.see(values);
          power += values * values;
        });
        Real* to = x.at(image, y, 0) + c;
#pragma GCC unroll 4
        for (Index i = 0; i < X; ++i) to[i * stride] = line_[i];
      }
    }
    peak_ = peak;
    layers_[0].x_power[image] = sum_lanes(power);
  }

  // Replaces layer l's y by the gradient by it, and sums what its bias and its step size need.
  void pass_through_relu(Index l, Index images, const Showing<Real>& showing) {
    const Layer<Real>& layer = layers_[l];
    Norms& norms = norms_[l];
    const Index outs = layer.kernel.outs;
    fill_padded(layer.bias_gradient(), outs, Real(0));
    fill_padded(norms.own_signal, outs, Real(0));
    norms.own_pre = 0;
    for (Index image = 0; image < images; ++image) {
      const double w = showing.w[seat_.row(image)];
      const Real per_w = w > 0 ? 1 / w : 0;
      if (w > 0) norms.own_pre += layer.patch_power(image);
      for (Index i = 0; i < outs; i += lanes) {
        const Matrix<Real> y = layer.y.from(image * layer.positions, i);
        const V bias = load(layer.kernel.bias() + i);  // in the padding it is 0 like y, so that d is 0 there
        V sum{}, power{};
        layers_[l + 1].dx.for_pixels(image, [&](Index position, const Real* g) COLA_LAMBDA {
          const V d = load(y[position]) + bias > 0 ? load(g + i) : V{};
          store(y[position], d);
          sum += d;
          power += (d * per_w) * (d * per_w);
        });
        store(layer.bias_gradient() + i, load(layer.bias_gradient() + i) + sum);
        store(norms.own_signal + i, load(norms.own_signal + i) + power);
      }
    }
  }

  const Job& job_;
  Seat seat_;
  Index depth_;
  Layer<Real>* layers_;
  Norms* norms_;
  Real* line_;  // one row of one channel of an image
  Peak<Real> peak_;
};

}  // namespace cola::COLA_ISA::conv
