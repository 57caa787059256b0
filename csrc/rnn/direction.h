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
  Matrix<Real> h = {layer.outputs.template at<Real>() + index * layer.H, layer.directions* layer.H};  // [N, H]
};

// One part's place in a team.
struct Seat {
  int rank, size;
  Watch& watch;
};

// Builds a Worker(space, seat, arguments...) for each part.
template <class Worker, class... Arguments>
Worker* make_workers(int size, Workspace& space, Watch& watch, const Arguments&... arguments) {
  return space.per_part(size, [&](int part) { return Worker(space, Seat{part, size, watch}, arguments...); });
}

// Runs workers that never wait for each other.
template <class Worker, class... Arguments>
void run_workers(int size, const Runtime& runtime, Workspace& space, Watch& watch, const Arguments&... arguments) {
  if (watch.stopped()) return;
  Worker* workers = make_workers<Worker>(size, space, watch, arguments...);
  Team(size, runtime, watch).each([&](int part) { workers[part].run(); });
}

// `work` counts vector multiply-adds. A thread must get this many to be worth waking.
inline int team_size(double work, Index most, const Runtime& runtime) {
  constexpr double kLeastPerCall = 20000;
  return runtime.team_size(work / kLeastPerCall, most);
}

}  // namespace cola::COLA_ISA
