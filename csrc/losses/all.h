// The list of losses.
#pragma once

#include <stdexcept>

#include "losses/bce.h"
#include "losses/cross_entropy.h"
#include "losses/gaussian.h"
#include "losses/mse.h"

namespace cola::COLA_ISA {

template <class Real, class Loss, class... Others>
LossKernel<Real> find_loss_among(const LossSpec& spec) {
  if (spec.name == Loss::kName && spec.ids == Loss::kIds && spec.outputs_per_target == Loss::kOutputs) {
    return &Loss::template compare<Real>;
  }
  if constexpr (sizeof...(Others) > 0) {
    return find_loss_among<Real, Others...>(spec);
  } else {
    throw std::invalid_argument("the C++ back end has no loss " + spec.name);
  }
}

// Throws if there is no such loss.
template <class Real>
LossKernel<Real> find_loss(const LossSpec& spec) {
  return find_loss_among<Real, CrossEntropy, Mse, Bce, Gaussian>(spec);
}

}  // namespace cola::COLA_ISA
