// A working copy of some columns of a weight, with their gradient, moments and average. Windows change only such
// copies, and write them to the model once the whole call has succeeded.
#pragma once

#include "scan/panels.h"
#include "window/optimizer.h"

namespace cola::COLA_ISA::scan {

template <class Real>
class Parameter {
  using V = Vec<Real>;

 public:
  const Columns<Real> columns;
  const Panels<Real> value;
  Panels<Real> gradient;  // no data if it is frozen

  // `ratio` is its rate over lr. With 0 it is frozen, and works with its average.
  Parameter(Workspace &space, const ModelCall &call, const WeightSlots &slots, const Columns<Real> &columns,
            double ratio)
      : columns(columns),
        value(space, call.design.tensors[slots.weight].shape[0], columns.width()),
        ratio_(ratio),
        stride_(call.design.tensors[slots.weight].shape[1]),
        weight_(call.model.at<Real>(slots.weight)) {
    if (!ratio) return;
    const auto alike = [&] { return Panels<Real>(space, value.depth(), columns.width()); };
    gradient = alike();
    lead_ = call.model.at<Real>(slots.lead);
    if (lead_) average_ = alike();
    moments_ = call.model.at<Real>(slots.moments);
    for (int n = 0; moments_ && n < 2; ++n) own_moments_[n] = alike();
  }

  bool learns() const { return gradient.data; }
  double gradient_power() const { return learns() ? power_of(gradient.data, gradient.size()) : 0; }

  __attribute__((noinline)) void copy_in() {
    if (!lead_) {
      value.read({weight_, stride_}, columns);
    } else {
      const Real *weight = weight_, *lead = lead_;
      value.for_elements(columns, stride_, [=, to = value.data](Index given, Index own, auto access) COLA_LAMBDA {
        store(to + own, access.get(weight + given) + access.get(lead + given));
      });
    }
    for (int n = 0; moments_ && n < 2; ++n) own_moments_[n].read(moment(n), columns);
  }

  // Then moves the average by `share` of the way to the new weights.
  __attribute__((noinline)) void update(const Optimizer<Real> &given, Real share) {
    if (!learns()) return;
    const Optimizer<Real> optimizer = given;
    const Real rate = optimizer.lr * ratio_, decay = optimizer.weight_decay * optimizer.lr * ratio_;
    Real *w = value.data, *g = gradient.data, *average = share ? average_.data : nullptr;
    Real *m = moments_ ? own_moments_[0].data : g, *v = moments_ ? own_moments_[1].data : g;
    if (average && !std::exchange(has_average_, true)) average_.read({weight_, stride_}, columns);
    for (Index i = 0, size = value.size(); i < size; i += kLanes<Real>) {
      const V old = load(w + i), next = old - (decay * old + rate * optimizer.direction(load(g + i), m + i, v + i));
      store(w + i, next);
      if (average) store(average + i, load(average + i) + share * (next - load(average + i)));
    }
    changed_ = true;
  }

  // Adam's moments are finite if the weights are.
  bool is_sound() const {
    Peak<Real> peak;
    peak.see(value.data, value.size());
    return peak.within(kLimit);
  }

  __attribute__((noinline)) void copy_out() const {
    if (!changed_) return;
    for (int n = 0; moments_ && n < 2; ++n) own_moments_[n].write(moment(n), columns);
    if (!lead_) return value.write({weight_, stride_}, columns);
    Real *weight = weight_, *lead = lead_;
    const Real *learnt = value.data, *average = has_average_ ? average_.data : nullptr;
    value.for_elements(columns, stride_, [=](Index given, Index own, auto access) COLA_LAMBDA {
      const V averaged = average ? load(average + own) : access.get(weight + given);
      if (average) access.put(weight + given, averaged);
      access.put(lead + given, load(learnt + own) - averaged);
    });
  }

 private:
  Matrix<Real> moment(int n) const { return {moments_ + n * value.depth() * stride_, stride_}; }

  const double ratio_;
  const Index stride_;
  Real *weight_, *lead_ = nullptr, *moments_ = nullptr;  // in the model
  Panels<Real> own_moments_[2], average_;
  bool has_average_ = false;  // until the first snapshot, the average is still the model's weight
  bool changed_ = false;
};

}  // namespace cola::COLA_ISA::scan
