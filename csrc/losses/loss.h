// What a loss is in C++: a function that turns outputs into w times the loss's gradient, in place. Compare
// reference/losses.
#pragma once

#include "common/math.h"
#include "common/rows.h"
#include "common/workspace.h"
#include "losses/spec.h"

namespace cola::COLA_ISA {

template <class Real>
struct Comparison {
  Matrix<Real> e;  // the outputs, and afterwards the gradient. Rows are padded with zeros to whole vectors.
  Index rows, output_size;
  const bool* scored;
  const Real* w;       // 0 where the row is not scored
  const Index* label;  // for a loss on class ids
  Matrix<Real> y;      // for a loss on values; NaN means no target
  Range counted;       // the rows whose loss is summed
  Real* scratch;       // 2 values per row
};

struct Score {
  double loss;         // the sum of w l over the counted rows
  double error_power;  // the sum of (e / w)^2 over all scored rows
};

template <class Real>
using LossKernel = Score (*)(const Comparison<Real>&);

// The base of a loss that is a sum over the targets' values. Loss::of_values(o, y) gets kOutputs vectors of outputs,
// turns them into their gradients and returns the losses.
template <class Loss>
struct LossOfValues {
  static constexpr bool kIds = false;

  template <class Real>
  static Score compare(const Comparison<Real>& c) {
    using V = Vec<Real>;
    V loss{}, power{};
    for (Index b = 0; b < c.rows; ++b) {
      V row_loss{}, row_power{};
      sweep<Real>(c.output_size, [&](Index k, auto access) COLA_LAMBDA {
        const V y = load(c.y[b] + k);
        const auto known = (y == y) & (lane_index<Real>() < Bits<Real>(c.scored[b] ? access.count : 0));
        V o[Loss::kOutputs];
        for (int part = 0; part < Loss::kOutputs; ++part) o[part] = access.get(c.e[b] + part * c.output_size + k);
        const V losses = Loss::of_values(o, y);
        row_loss += known ? losses : V{};
        for (int part = 0; part < Loss::kOutputs; ++part) {
          const V error = known ? o[part] : V{};
          access.put(c.e[b] + part * c.output_size + k, c.w[b] * error);
          row_power += error * error;
        }
      });
      power += row_power;
      if (c.counted.contains(b)) loss += c.w[b] * row_loss;
    }
    return {sum_lanes(loss), sum_lanes(power)};
  }
};

}  // namespace cola::COLA_ISA
