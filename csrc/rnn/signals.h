// What the workers of one direction's backward pass read, and the delta that they share.
#pragma once

#include "common/math.h"
#include "rnn/direction.h"

namespace cola::COLA_ISA {

template <class Real>
struct Signals : Direction<Real> {
  const rnn::Backward& job;
  Matrix<Real> delta;  // [N, H], padded
  Matrix<Real> g_n = matrix_of<Real>(job.g_n[this->index]);

  // The gradient of row b's output at step k, with that of h_n where the row ends.
  COLA_INLINE void read_gradient(Index k, Index b, Range units, Real* to) const {
    if (job.g) {
      gather(job.g, this->steps.template row<Real>(job.g, k, b), offset() + units.first, units.size(), to);
    } else {
      fill_padded(to, units.size(), Real(0));
    }
    if (!ends(k, b)) return;
    for_vectors(g_n[b] + units.first, units.size(),
                [&](Index i, Vec<Real> g) COLA_LAMBDA { store(to + i, load(to + i) + g); });
  }

  // Whether that gradient is other than 0 for any unit, this thread's or not. The first unit usually tells.
  bool scored(Index k, Index b) const {
    const Index stride = job.g ? job.g.stride[job.g.rank - 1] / Index(sizeof(Real)) : 0;
    const Real zero = 0, *g = job.g ? this->steps.template row<Real>(job.g, k, b) + offset() * stride : &zero;
    const Real* last = ends(k, b) ? g_n[b] : nullptr;
    for (Index i = 0, count = stride || last ? this->layer.H : 1; i < count; ++i) {
      if (g[i * stride] + (last ? last[i] : 0) != 0) return true;
    }
    return false;
  }

  // Calls each(i, slope) for the vectors of `units`, with i counted from the first of them.
  template <class Each>
  COLA_INLINE void for_slopes(Index k, Index b, Range units, Each each) const {
    using V = Vec<Real>;
    const Real* h = this->h[this->steps.start(k) + b] + units.first;
    if (this->layer.relu) {
      for_vectors(h, units.size(), [&](Index i, V x) COLA_LAMBDA { each(i, x > 0 ? V{} + 1 : V{}); });
    } else {
      for_vectors(h, units.size(), [&](Index i, V x) COLA_LAMBDA { each(i, 1 - x * x); });
    }
  }

 private:
  Index offset() const { return this->index * this->layer.H; }
  bool ends(Index k, Index b) const { return g_n.data && b >= this->steps.live(k + 1); }
};

}  // namespace cola::COLA_ISA
