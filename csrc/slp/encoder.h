// Turns one sample into input spikes, and those into currents, at a cost that follows the number of events.
//
// An input above 0.5 spikes at most steps. Its row of weights is added once, for all steps, and its events are the
// steps that it misses. On MNIST that leaves under a quarter of the rows that the spikes would add.
#pragma once

#include "slp/sums.h"

namespace cola::COLA_ISA::slp {

// An integer hash (Wellons's lowbias32), on scalars and vectors.
template <class Word>
COLA_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Some columns of the first layer's weights, and their biases.
template <class Real>
struct Panel {
  Real *weight, *bias;
  Index stride, width;
};

// A slot is a place in the list of the sample's nonzero inputs.
class alignas(128) Encoder {
 public:
  Encoder(Index width, const Encoding& encoding)
      : width_(width),
        encoding_(encoding),
        lists_(2, width + kListSlack),
        values_(3, width + kListSlack),
        events_(1, width * encoding.steps + kListSlack, {}),
        ends_(encoding.steps + 1) {}

  Index slots() const { return slots_; }
  const std::int32_t* inputs() const { return lists_[0]; }
  const float* values() const { return values_[0]; }
  const float* spike_counts() const { return values_[1]; }

  void read(const Array& inputs, Index sample) {
    float *row = values_[1], *values = values_[0];
    read_row(inputs.at<char>(sample), inputs.type, inputs.stride[1], width_, row);
    std::int32_t *list = lists_[0], *end = list;
    sweep<float>(width_, [&](Index i, auto access) COLA_LAMBDA { end = append_lanes(end, access.get(row + i), i); });
    slots_ = end - list;
    for (Index slot = 0; slot < slots_; ++slot) values[slot] = row[list[slot]];
    store(values + slots_, Vec<float>{});
  }

  void draw(Index position) {
    constexpr std::uint32_t kStride = 0x9e3779b9u;
    const Vec<float> zero{}, one = splat(1.f);
    const std::uint32_t key = mix(encoding_.first + std::uint32_t(position) * encoding_.step);
    const Index slots = slots_;
    const std::int32_t* inputs = lists_[0];
    float *values = values_[0], *counts = values_[1], *signs = values_[2];
    std::int32_t* end = lists_[1];
    for (Index slot = 0; slot < slots; slot += kLanes<float>) {
      const Vec<float> steady = load(values + slot) > 0.5f ? one : zero;
      end = append_lanes(end, steady, slot);
      store(signs + slot, 1 - 2 * steady), store(counts + slot, zero);
    }
    steady_ = end - lists_[1], end = events_[0];
    for (Index t = 0; t < encoding_.steps; ++t) {
      const std::uint32_t start = key + std::uint32_t(t * width_) * kStride;
      for (Index slot = 0; slot < slots; slot += kLanes<float>) {
        const auto bits = (Vec<std::int32_t>)(mix(start + (Vec<std::uint32_t>)load(inputs + slot) * kStride) >> 8);
        const Vec<float> x = load(values + slot), uniform = __builtin_convertvector(bits, Vec<float>) * 0x1p-24f;
        const Vec<float> spike = uniform < x ? one : zero;
        store(counts + slot, load(counts + slot) + spike);
        end = append_lanes(end, x > 0.5f ? spike - 1 : spike, slot);
      }
      ends_[t + 1] = end - events_[0];
    }
  }

  // out[t] = bias + spikes[t] weight. `base` is a row of scratch.
  template <class Real>
  void currents(const Panel<Real>& panel, Real* base, Real* out, Index out_stride) const {
    const std::int32_t *inputs = lists_[0], *steady = lists_[1];
    const float* signs = values_[2];
    const Index stride = panel.stride;
    // The rows of a narrow strip stay in the first-level cache from step to step.
    constexpr int kWidth = std::min(256 / kVectorBytes, 8), kStrip = kWidth * kLanes<Real>;
    for (Index first = 0; first < panel.width; first += kStrip) {
      const Index j = std::max<Index>(std::min(first, panel.width - kStrip), 0),
                  n = std::min<Index>(kStrip, panel.width);
      const Real* weight = panel.weight + j;
      sum_rows<kWidth>(base, (const Real*)panel.bias + j, n, steady_, [=](Index k) COLA_LAMBDA {
        return Term<Real>{weight + inputs[steady[k]] * stride, 1};
      });
      for (Index t = 0; t < encoding_.steps; ++t) {
        const std::int32_t* events = events_[0] + ends_[t];
        // Another thread may have read these lines last.
        for (Index k = 0; t + 3 < encoding_.steps && k < n; k += 64 / sizeof(Real)) {
          __builtin_prefetch(out + (t + 3) * out_stride + j + k, 1);
        }
        sum_rows<kWidth>(out + t * out_stride + j, (const Real*)base, n, ends_[t + 1] - ends_[t],
                         [=](Index k) COLA_LAMBDA {
                           return Term<Real>{weight + inputs[events[k]] * stride, signs[events[k]]};
                         });
      }
    }
  }

  // emit(input, t, sign) for each row that `currents` adds; t is -1 for those added to all steps.
  template <class Emit>
  void list_events(Emit emit) const {
    for (Index k = 0; k < steady_; ++k) emit(inputs()[lists_[1][k]], -1, 1.f);
    for (Index t = 0; t < encoding_.steps; ++t) {
      for (Index k = ends_[t]; k < ends_[t + 1]; ++k) emit(inputs()[events_[0][k]], t, values_[2][events_[0][k]]);
    }
  }

 private:
  Index width_, slots_ = 0, steady_ = 0;
  Encoding encoding_;
  Rows<std::int32_t> lists_;   // the input of each slot; the slots above 0.5
  Rows<float> values_;         // by slot: the input, its spike count, the sign of its events
  Rows<std::int32_t> events_;  // slots, step after step
  std::vector<Index> ends_;
};

}  // namespace cola::COLA_ISA::slp
