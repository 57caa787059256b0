// What the parts of one call share, and which rows each of them has.
#pragma once

#include "conv/kernel.h"
#include "losses/all.h"

namespace cola::COLA_ISA::conv {

template <class Real>
struct Shared {
  const Job& job;
  const int parts;
  const LossKernel<Real> loss;
  // The encoder's kernels, then the input's, then with stills the recurrent one. With frames, the input's kernel reads
  // the features and h together, since both change at every step.
  std::vector<Kernel<Real>> kernels;
  std::vector<Shape> inputs;  // of each kernel
  Matrix<Real> means[2];      // [B, H], of h. There are two, since a fast part may be one step ahead.

  Shared(Workspace& space, const Job& job, int parts)
      : job(job), parts(parts), loss(find_loss<Real>(job.head.design.loss)) {
    const bool learning = job.head.learning();
    Index Y = job.images.shape[3], X = job.images.shape[4];
    const auto add = [&](const Learnt& first, const Learnt& second, const Learnt& bias, bool trained) {
      kernels.emplace_back(space, first, second, bias, learning && trained, parts);
      inputs.push_back({Y, X, kernels.back().ins});
    };
    for (const EncoderLayer& layer : job.encoder) {
      add(layer.kernel, {}, layer.bias, layer.trained);
      Y = ceil_div(Y, 2);
      X = ceil_div(X, 2);
    }
    add(job.input_kernel, job.still ? Learnt{} : job.recurrent_kernel, job.bias, true);
    if (job.still) add(job.recurrent_kernel, {}, {}, true);
    for (Matrix<Real>& slot : means) slot = space.matrix<Real>(job.head.batch.B, kernels.back().outs);
  }
};

// The feed's rows are dealt out in turn, so that the parts stay even as rows end. A part calls its own rows images.
struct Seat {
  int part, parts;

  Index row(Index image) const { return image * parts + part; }
  Index images_among(Index rows) const { return (rows - part + parts - 1) / parts; }
  Index active_among(Index rows) const { return std::min<Index>(rows, parts); }
};

}  // namespace cola::COLA_ISA::conv
