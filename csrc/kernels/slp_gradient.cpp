// The two autograd functions of the gradient engine: the event-driven input layer, and a LIF layer over time.
#include "slp/encoder.h"

namespace cola::COLA_ISA::slp {

template <class Real>
void input_forward(const CurrentsJob& job, const Runtime& runtime) {
  const Index batch = job.currents.shape[0], steps = job.encoding.steps, n = job.weight.shape[1];
  const int threads = threads_for(runtime, batch * steps * n);
  std::vector<Encoder> encoders;
  for (int rank = 0; rank < threads; ++rank) encoders.emplace_back(job.weight.shape[0], job.encoding);
  const Rows<Real> bases(threads, n);
  share_out(batch, threads, runtime, [&](int part, Range samples) {
    Encoder& encoder = encoders[part];
    for (Index b = samples.first; b < samples.end; ++b) {
      encoder.read(job.inputs, b), encoder.draw(b);
      encoder.currents(Panel<Real>{job.weight.at<Real>(), job.bias.at<Real>(), n, n}, bases[part],
                       job.currents.at<Real>(b), n);
    }
  });
}

// Draws the same spikes again, which costs less than keeping them.
template <class Real>
void input_backward(const CurrentsJob& job, const Runtime& runtime) {
  const Index batch = job.currents.shape[0], steps = job.encoding.steps;
  const Index m = job.weight.shape[0], n = job.weight.shape[1];
  Encoder encoder(m, job.encoding);
  const Rows<Real> totals(batch, n, {});
  std::vector<std::pair<Index, Term<Real>>> events;
  for (Index b = 0; b < batch; ++b) {
    const Real* rows = job.currents.at<Real>(b);
    sum_rows(totals[b], (const Real*)nullptr, n, steps, [=](Index t) COLA_LAMBDA {
      return Term<Real>{rows + t * n, 1};
    });
    encoder.read(job.inputs, b), encoder.draw(b);
    encoder.list_events([&](Index i, Index t, float sign) {
      events.push_back({i, {t < 0 ? totals[b] : rows + t * n, sign}});
    });
  }
  sum_rows(job.bias.at<Real>(), (const Real*)nullptr, n, batch, [&](Index b) { return Term<Real>{totals[b], 1}; });
  OuterSum<Real> gradient(m, events.size());
  gradient.collect([&](auto emit) {
    for (const auto& [i, term] : events) emit(i, term);
  });
  share_out(m, threads_for(runtime, m * n), runtime, [&](int, Range rows) {
    for (Index i = rows.first; i < rows.end; ++i) gradient.row(i, {0, n}, job.weight.at<Real>(i));
  });
}

template <class Real>
void scan(const LifJob& job, const Runtime& runtime) {
  const Index batch = job.from.shape[0], steps = job.from.shape[1], n = job.from.shape[2];
  const Real leak = Real(job.leak);
  share_out(batch, threads_for(runtime, batch * steps * n), runtime, [&](int, Range samples) {
    const Vec<Real> zero{}, one = splat(Real(1));
    for (Index b = samples.first; b < samples.end; ++b) {
      for (Index k = 0; k < steps; ++k) {
        const Index t = job.backward ? steps - 1 - k : k;
        const Real* from = job.from.at<Real>(b, t);
        Real *potentials = job.potentials.at<Real>(b, t), *to = job.to.at<Real>(b, t);
        if (job.backward) {
          sweep<Real>(n, [&](Index j, auto access) COLA_LAMBDA {
            const Vec<Real> u = access.get(potentials + j), later = k ? access.get(to + n + j) : zero;
            access.put(to + j, access.get(from + j) * vmax(zero, 1 - vabs(u - 1)) + leak * (u >= 1 ? zero : later));
          });
        } else {
          sweep<Real>(n, [&](Index j, auto access) COLA_LAMBDA {
            const Vec<Real> before = k ? access.get(potentials - n + j) : zero;
            const Vec<Real> u = leak * (before >= 1 ? zero : before) + access.get(from + j);
            access.put(potentials + j, u), access.put(to + j, u >= 1 ? one : zero);
          });
        }
      }
    }
  });
}

}  // namespace cola::COLA_ISA::slp

template <>
void cola::slp::currents<cola::kIsa>(const CurrentsJob& job, const Runtime& runtime) {
  using namespace COLA_ISA::slp;
  const bool single = job.weight.type == Type::f32;
  if (job.backward) return single ? input_backward<float>(job, runtime) : input_backward<double>(job, runtime);
  single ? input_forward<float>(job, runtime) : input_forward<double>(job, runtime);
}

template <>
void cola::slp::lif<cola::kIsa>(const LifJob& job, const Runtime& runtime) {
  using COLA_ISA::slp::scan;
  job.from.type == Type::f32 ? scan<float>(job, runtime) : scan<double>(job, runtime);
}
