// The steps of one window, as read from the caller's batch. Every part has a Window of its own.
//
// Its rows are packed: the live rows of the first step, then those of the second, each in the feed's order.
#pragma once

#include "online/feed.h"
#include "scan/slice.h"

namespace cola::COLA_ISA::scan {

template <class Real>
class Window {
 public:
  const Index most_steps, most_rows;
  Feed<Real> feed;
  Steps steps;
  Index t = 0;             // of its first step, in the call
  double weight = 0;       // the sum of w
  double lr = 0;           // at its last step
  Index first_read = 0;    // no output before this step is scored, asked for, or left in the state
  Matrix<Real> inputs, y;  // from here on, all are packed
  Index *token, *label;
  Index* origin;  // the row's place in the caller's [T B]
  Real* w;        // sums to 1, unless nothing is scored
  bool* scored;

  Window(Workspace& space, const ModelCall& call)
      : most_steps(std::min(call.design.window, call.batch.T)),
        most_rows(most_steps * call.batch.B),
        feed(space, call.design, call.batch),
        w(space.take<Real>(most_rows)),
        scored(space.take<bool>(most_rows)),
        call_(call),
        starts_(space.take<Index>(most_steps + 1)),
        resets_(space.take<bool>(most_rows)) {
    for (Index** list : {&token, &label, &origin}) *list = space.take<Index>(most_rows);
    if (!call.design.tokens) inputs = space.matrix<Real>(most_rows, call.design.D);
    if (!call.design.loss.ids) y = space.matrix<Real>(most_rows, call.design.output_size);
    steps.starts = starts_;
    starts_[0] = 0;
  }

  Index rows() const { return starts_[steps.T]; }
  Index rows_before(Index k) const { return starts_[k]; }
  bool is_first() const { return t == 0; }
  bool is_last() const { return !feed.live; }
  // The rows whose last step is in this window.
  Range ending() const { return {feed.live, steps.live(0)}; }
  Index steps_of(Index b) const { return std::clamp<Index>(feed.length[b] - t, 0, steps.T); }

  void read_next() {
    t += steps.T;
    const Index T = steps.T = std::min(most_steps, feed.length[0] - t);
    const bool all_read = call_.results.outputs || call_.model.settings.readout_decay != 0;
    first_read = all_read ? 0 : T;
    weight = 0;
    feed.advance(t, [](Index) {});
    for (Index k = 0; k < T; ++k) {
      read_step(k);
      const bool any_scored = feed.scored_count, some_end = feed.length[feed.live - 1] == t + k + 1;
      if (any_scored || some_end) first_read = std::min(first_read, k);
      feed.advance(t + k + 1, [](Index) {});
    }
    for (Index n = 0; weight > 0 && n < rows(); ++n) w[n] /= weight;
    steps.resets = call_.batch.resets && std::count(resets_, resets_ + rows(), true) ? resets_ : nullptr;

    const Array& schedule = call_.batch.schedule;
    lr = call_.model.settings.lr * (schedule ? schedule.get<double>(std::min(t + most_steps, call_.batch.T) - 1) : 1);
  }

 private:
  void read_step(Index k) {
    const double weight_before = std::exchange(feed.total_weight, 0);
    feed.read_step();
    weight += feed.total_weight;
    feed.total_weight += weight_before;

    const Index start = starts_[k], live = feed.live;
    starts_[k + 1] = start + live;
    if (call_.design.tokens) {
      std::copy_n(feed.token, live, token + start);
    } else {
      feed.read_inputs(inputs.from(start));
    }
    if (y.data) copy_rows_in(feed.y, live, call_.design.output_size, y.from(start));
    std::copy_n(feed.label, live, label + start);
    std::copy_n(feed.w, live, w + start);
    std::copy_n(feed.scored, live, scored + start);
    std::copy_n(feed.fresh, live, resets_ + start);
    for (Index b = 0, first = (t + k) * call_.batch.B; b < live; ++b) origin[start + b] = first + feed.order[b];
  }

  const ModelCall& call_;
  Index* starts_;
  bool* resets_;
};

}  // namespace cola::COLA_ISA::scan
