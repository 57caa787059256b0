// One part of a net that learns a window at a time: its units of every layer, and their columns of the readout.
// kernels/window.cpp has the order of the stages. Compare reference/window.py.
#pragma once

#include "online/averaging.h"
#include "window/layer.h"
#include "window/readout.h"

namespace cola::COLA_ISA::scan {

// What a part tells the others at the end of a window, or of the call.
struct alignas(64) Note {
  double power, loss;
  bool bad, sound;
};

template <class Real>
struct SharedNet {
  const ModelCall& call;
  const int parts;
  const SharedLayer<Real>* layers;
  const SharedReadout<Real> readout;
  Note* notes;  // [2, parts]: windows take turns, since one may end with no other meeting
};

template <class Real>
class alignas(64) WindowWorker {
 public:
  Window<Real> window;
  WindowReadout<Real> readout;
  WindowLayer<Real>* layers;

  WindowWorker(Workspace& space, const SharedNet<Real>& net, int part)
      : window(space, net.call),
        readout(space, net.call, net.readout, window, part, units(net, net.call.design.L - 1, part)),
        layers(space.take<WindowLayer<Real>>(net.call.design.L)),
        net_(net),
        call_(net.call),
        L_(net.call.design.L),
        part_(part) {
    for (Index l = 0; l < L_; ++l) {
      const Range own = units(net, l, part);
      const Incoming<Real> g =
          l + 1 == L_ ? Incoming<Real>{Sequence<Real>::packed(readout.g), readout.columns.pitch()}
                      : Incoming<Real>{Sequence<Real>::packed(net.layers[l + 1].by_inputs).from_column(own.first),
                                       net.layers[l].shape.U};
      const Matrix<Real> inputs = l ? net.layers[l - 1].h : window.inputs;
      new (layers + l) WindowLayer<Real>(space, call_, l, net.layers[l], window, part, own, inputs, g);
    }
  }

  void copy_in() {
    window.feed.start();
    for (Index l = 0; l < L_; ++l) layers[l].copy_in();
    readout.copy_in();
    std::copy_n(call_.model.at<Real>(call_.design.norms), kNormPre, norms_);
    if (call_.batch.lengths) for_share(call_.results.outputs, [](Real& x) { x = 0; });
    for_share(call_.results.input_grad, [](Real& x) { x = 0; });
  }

  bool learns() const { return window.weight > 0 && window.lr != 0; }
  bool backpropagates() const { return learns() || (window.weight > 0 && call_.results.input_grad); }

  void start_backward(Index l) {
    layers[l].start_backward(l + 1 == L_ ? window.first_read : layers[l + 1].steps().first);
  }

  // It is divided by the call's weight at the end.
  void write_input_gradient() const {
    const Index D = call_.design.D, first = window.rows_before(layers[0].steps().first);
    const Range share = share_of(window.rows() - first, part_, net_.parts);
    const Real weight = window.weight;
    for (Index n = first + share.first; n < first + share.end; ++n) {
      const Real* row = net_.layers[0].by_inputs[n];
      write_out(call_.results.input_grad.template at<Real>() + window.origin[n] * D, D,
                [&](Index i) COLA_LAMBDA { return weight * load(row + i); });
    }
  }

  // The last stage before the parts meet at the end of window number `n`.
  void report(Index n, Watch& watch) {
    double power = learns() ? readout.gradient_power() : 0;
    for (Index l = 0; l < L_; ++l) {
      layers[l].move_traces(learns(), watch);
      if (learns()) power += layers[l].finish_gradient();
    }
    net_.notes[n % 2 * net_.parts + part_] = {power, 0, window.feed.bad(), true};
  }

  // Returns whether another window follows. All parts give the same answer.
  bool update(Index n) {
    const Note total = sum_notes(n);
    if (total.bad) return false;
    if (learns()) {
      const Optimizer<Real> optimizer(call_, window.lr, total.power, norms_[kNormAge]);
      const Real share = call_.design.averaged() ? snapshot_share(norms_) : 0;
      for (Index l = 0; l < L_; ++l) layers[l].update(optimizer, share);
      readout.update(optimizer, share);
    }
    for (Index l = 0; l < L_; ++l) layers[l].next_window();
    return !window.is_last();
  }

  // After the last window, which is number `n`. Ctrl-C may have cut its traces short.
  void inspect(Index n, const Watch& watch) const {
    Note& note = net_.notes[(n + 1) % 2 * net_.parts + part_];
    note = {0, readout.loss, window.feed.bad(), readout.is_sound() && !watch.stopped()};
    for (Index l = 0; l < L_; ++l) note.sound &= layers[l].is_sound();
  }

  // Changes the model, unless some part has found a fault.
  Fault finish(Index n) {
    const Note total = sum_notes(n + 1);
    const double weight = window.feed.total_weight ? window.feed.total_weight : 1;
    const Real loss = total.loss / weight;
    if (total.bad) return kBadInput;
    if (!total.sound || !std::isfinite(loss)) return kDiverged;
    for (Index l = 0; l < L_; ++l) layers[l].copy_out();
    readout.copy_out();
    for_share(call_.results.input_grad, [weight](Real& x) { x /= Real(weight); });
    if (part_ == 0) {
      *call_.results.loss.template at<Real>() = loss;
      std::copy_n(norms_, kNormPre, call_.model.at<Real>(call_.design.norms));
    }
    return kOk;
  }

 private:
  static Range units(const SharedNet<Real>& net, Index l, int part) {
    return units_of(net.layers[l].shape.U, part, net.parts, kLanes<Real>);
  }

  Note sum_notes(Index n) const {
    Note total{0, 0, false, true};
    for (int part = 0; part < net_.parts; ++part) {
      const Note& note = net_.notes[n % 2 * net_.parts + part];
      total = {total.power + note.power, total.loss + note.loss, total.bad || note.bad, total.sound && note.sound};
    }
    return total;
  }

  // Calls each(element) on this part's share of a result [T, B, n], if it is given.
  template <class Each>
  void for_share(const Array& result, Each each) const {
    const Range own = share_of(result.shape[0] * result.shape[1] * result.shape[2], part_, net_.parts);
    if (result) std::for_each(result.at<Real>() + own.first, result.at<Real>() + own.end, each);
  }

  const SharedNet<Real>& net_;
  const ModelCall& call_;
  const Index L_;
  const int part_;
  double norms_[kNormPre];
};

}  // namespace cola::COLA_ISA::scan
