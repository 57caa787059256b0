// One direction of a layer as its workers see it, and how they are put on threads.
#pragma once

#include "common/rows.h"
#include "common/workspace.h"
#include "rnn/job.h"

namespace cola::COLA_ISA {

// Of a contiguous array with two axes.
template <class Real>
Matrix<Real> matrix_of(const Array& array) {
  return {array.at<Real>(), array.shape[1]};
}

// As copy_in, from any stride. The gradient of a sum has stride 0.
template <class Real>
COLA_INLINE void gather(const Array& array, const Real* row, Index first, Index count, Real* to) {
  const Index stride = array.stride[array.rank - 1];
  if (!stride) return fill_padded(to, count, *row);
  read_in(array, reinterpret_cast<const char*>(row) + first * stride, count, to, [](Vec<Real>) {});
}

template <class Real>
struct Direction {
  const rnn::Layer& layer;
  int index;
  rnn::Steps steps = layer.steps(index);
  Matrix<Real> w_xh = matrix_of<Real>(layer.weights[index].xh), w_hh = matrix_of<Real>(layer.weights[index].hh);
  Matrix<Real> h_0 = matrix_of<Real>(layer.h_0[index]);  // no data for zeros
  Matrix<Real> h = {layer.outputs.template at<Real>() + index * layer.H, layer.directions * layer.H};  // [N, H]
};

// One thread's place in a team.
struct Seat {
  int rank, size;
  Barrier& barrier;
  Watch& watch;

  // Called after about `operations` arithmetic operations. False once Ctrl-C has ended the call.
  bool go_on(double operations) const {
    if (rank == 0) watch.poll(operations);
    return !watch.stopped();
  }

  // As go_on, after waiting for the others. One that leaves arrives once more, for any who have not seen the stop yet.
  bool go_on_together(double operations) const {
    if (rank == 0) watch.poll(operations);
    barrier.sync(rank);
    if (!watch.stopped()) return true;
    barrier.arrive(rank);
    return false;
  }
};

// Builds a Worker(space, seat, arguments...) for each thread, where that may still throw, and then runs them all.
template <class Worker, class... Arguments>
void run_workers(int size, Workspace& space, Watch& watch, const Arguments&... arguments) {
  if (watch.stopped()) return;
  struct alignas(Workspace::kLine) Padded {
    Worker worker;
  };
  Barrier barrier(size);
  Padded* team = space.take<Padded>(size);
  for (int rank = 0; rank < size; ++rank) {
    new (team + rank) Padded{Worker(space, Seat{rank, size, barrier, watch}, arguments...)};
  }
  int granted = size;
  run_team(size, [&](int rank, int actual) {
    if (actual == size) team[rank].worker.run();
    if (rank == 0) granted = actual;
  });
  if (granted != size) run_workers<Worker>(granted, space, watch, arguments...);
}

// `work` counts vector multiply-adds. A thread must get this many to be worth waking.
inline int team_size(double work, Index most, const Runtime& runtime) {
  constexpr double kLeastPerCall = 20000;
  return runtime.team_size(work / kLeastPerCall, most);
}

struct Range {
  Index first, end;

  Index size() const { return end - first; }
};

// A seat's share of H units, in whole vectors.
template <class Real>
Range units_of(Index H, int rank, int size) {
  const Share share(ceil_div(H, kLanes<Real>), rank, size);
  return {share.first * kLanes<Real>, std::min(H, share.end() * kLanes<Real>)};
}

}  // namespace cola::COLA_ISA
