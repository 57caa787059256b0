// One thread's part of the fused trainer.
//
// A thread owns a range of hidden neurons: their columns of W1 and their biases, which stay in its cache. In a round
// every thread forms its columns of the input currents for as many samples as there are threads; after a barrier each
// simulates one of those samples. After a batch and one more barrier, each updates its columns. dW1 is never stored:
// a row is formed, propagated and added at once. The output layer is small, so each thread keeps and updates a copy.
#pragma once

#include "slp/phases.h"
#include "slp/propagation.h"

namespace cola::COLA_ISA::slp {

// What the threads exchange.
template <class Real>
class Exchange {
 public:
  Exchange(const NetworkJob& job, int parts)
      : batch(std::min(job.batch_size, job.order.shape[0])),
        parts(parts),
        steps_(current_steps(job)),
        currents_(2 * parts * steps_, job.output.weight.shape[0]),
        hidden_(3 * batch, job.output.weight.shape[0]),
        output_(2 * batch, job.output.weight.shape[1]) {}

  // Two sets take turns, so that a round can be filled while the last one is simulated.
  Real* currents(Index round, Index member) const {
    return currents_[(parts > 1 ? round % 2 * parts + member : 0) * steps_];
  }
  Rates<Real> free(Index b) const { return {hidden_[3 * b], output_[2 * b]}; }
  Rates<Real> taught(Index b) const { return {hidden_[3 * b + 1], output_[2 * b + 1]}; }
  Real* hidden_change(Index b) const { return hidden_[3 * b + 2]; }

  // Fetches sample b's rows for writing; the other threads read them in the last batch.
  void claim(Index b) const {
    for (const Real* at = hidden_[3 * b]; at < hidden_[3 * b + 3]; at += 64 / sizeof(Real)) __builtin_prefetch(at, 1);
  }

  const Index batch;
  const int parts;

 private:
  Index steps_;
  Rows<Real> currents_, hidden_, output_;
};

template <class Real>
class alignas(128) Learner {
 public:
  // Without `in_place` it works on a copy of its columns, whose rows are aligned and share no cache line.
  Learner(const NetworkJob& job, Exchange<Real>& shared, int part, Range own, bool in_place)
      : job_(job),
        shared_(shared),
        part_(part),
        inputs_(job.inputs.shape[1]),
        own_(own),
        copy_(in_place ? 0 : inputs_ + 1, round_up(own.size(), 32) + 16,
              {job.order.shape[0] >= 1000}),  // an odd stride uses all cache sets
        w1_(in_place ? whole_layer<Real>(job) : Panel<Real>{copy_[0], copy_[inputs_], copy_.stride(), own.size()}),
        w2_(job.output),
        phases_(job, w2_),
        lit_(shared.batch, inputs_, {}),
        lit_rates_(shared.batch, inputs_, {}),
        lit_counts_(shared.batch),
        row_(1, w2_.hidden),
        dw1_(inputs_, shared.batch * inputs_),
        dw2_(w2_.outputs, 2 * shared.batch * w2_.outputs),
        slp1_(inputs_, w2_.hidden, own, job.hidden.rule, job.hidden.mask),
        slp2_(w2_.outputs, w2_.hidden, {0, w2_.hidden}, job.output.rule.transposed(), transposed(job.output.mask)) {}

  void copy_in() {
    pair_rows([&](Real* user, Real* mine) { std::copy_n(user, own_.size(), mine); });
  }

  // A round takes one sample for each part, from sample b of the batch on.
  void present_round(Index round, Range batch, Index b) {
    if (shared_.parts > 1 && b + part_ < batch.size()) shared_.claim(b + part_);
    for (Index member = 0; member < shared_.parts && b + member < batch.size(); ++member) {
      present(batch.first + b + member, b + member, shared_.currents(round, member));
    }
  }

  void simulate_round(Index round, Range batch, Index b) {
    if (b + part_ < batch.size()) simulate(batch.first + b + part_, b + part_, shared_.currents(round, part_));
  }

  void update(Range batch) {
    const double scale = *job_.lr_scale.at<double>(batch.first / shared_.batch);
    update_hidden(batch.size(), job_.hidden.lr * scale);
    update_output(batch.size(), job_.output.lr * scale);
    if (part_ == 0) *job_.seen.at<Index>() += batch.size();
  }

  void copy_out() {
    pair_rows([&](Real* user, Real* mine) { std::copy_n(mine, own_.size(), user); });
    if (part_ == 0) w2_.write(job_.output);
  }

 private:
  static Array transposed(Array matrix) {
    std::swap(matrix.shape[0], matrix.shape[1]), std::swap(matrix.stride[0], matrix.stride[1]);
    return matrix;
  }

  template <class Copy>
  void pair_rows(Copy copy) const {
    if (w1_.weight != copy_[0]) return;
    for (Index i = 0; i < inputs_; ++i) copy(job_.hidden.weight.at<Real>(i, own_.first), copy_[i]);
    copy(job_.hidden.bias.at<Real>(own_.first), w1_.bias);
  }

  void present(Index position, Index b, Real* currents) {
    for (Index i = 0; position + 1 < job_.order.shape[0] && i < inputs_; i += 16) {
      __builtin_prefetch(job_.inputs.at<char>(*job_.order.at<Index>(position + 1), i), 0, 2);
    }
    phases_.present(*job_.order.at<Index>(position), position, w1_, currents + own_.first);
    const Encoder& encoder = phases_.encoder();
    const Index slots = lit_counts_[b] = encoder.slots();
    const float* amounts = job_.spiking ? encoder.spike_counts() : encoder.values();
    const Real steps = Real(current_steps(job_));
    std::copy_n(encoder.inputs(), slots, lit_[b]);
    std::transform(amounts, amounts + slots, lit_rates_[b], [=](float amount) { return amount / steps; });
  }

  void simulate(Index position, Index b, const Real* currents) {
    const Rates<Real> free = shared_.free(b), taught = shared_.taught(b);
    phases_.run_free(currents, free, position);
    phases_.run_taught(currents, *job_.labels.at<Index>(*job_.order.at<Index>(position)), free, taught);
    Real* change = shared_.hidden_change(b);
    for (Index j = 0; j < w2_.hidden; j += kLanes<Real>)
      store(change + j, load(taught.hidden + j) - load(free.hidden + j));
  }

  // The step per unit of change in one sample's rates.
  Real step(double lr) const { return Real(lr / (job_.spiking ? 1 : kNudge) / double(job_.batch_size)); }

  void apply(Propagation<Real>& slp, const OuterSum<Real>& dw, Real* weight, Index stride, double lr) {
    const auto source = [&](Index i, Range columns) {
      return dw.empty(i) ? nullptr : dw.row(i, {columns.first, round_up(columns.end, 16)}, row_[0]);
    };
    Thread alone;
    slp.run(
        source, [](const Real*) {}, {weight, stride, true, Real(1 - lr * job_.weight_decay)}, alone);
  }

  void update_hidden(Index size, double lr) {
    const Real step = this->step(lr);
    for (Index b = 0; b < size; ++b) {
      const Real* change = shared_.hidden_change(b) + own_.first;
      sweep<Real>(own_.size(), [&](Index j, auto access) COLA_LAMBDA {
        access.put(w1_.bias + j, access.get(w1_.bias + j) + step * load(change + j));
      });
    }
    // The inputs are clamped, so Eq. 9 and 10 agree here, and Eq. 8 gives no change.
    dw1_.collect([&](auto emit) {
      for (Index b = 0; b < size && job_.stdp != Stdp::pre; ++b) {
        const std::int32_t* lit = lit_[b];
        const Real *rates = lit_rates_[b], *change = shared_.hidden_change(b);
        for (Index k = 0, count = lit_counts_[b]; k < count; ++k) emit(lit[k], {change, step * rates[k]});
      }
    });
    apply(slp1_, dw1_, w1_.weight, w1_.stride, lr);
  }

  void update_output(Index size, double lr) {
    const Real step = this->step(lr);
    dw2_.collect([&](auto emit) {
      for (Index b = 0; b < size; ++b) {
        const Rates<Real> free = shared_.free(b), taught = shared_.taught(b);
        for (Index k = 0; k < w2_.outputs; ++k) {
          const auto add = [&](const Real* hidden, Real output) {
            if (output != 0) emit(k, {hidden, step * output});
          };
          if (job_.stdp == Stdp::pre) add(shared_.hidden_change(b), free.output[k]);
          if (job_.stdp == Stdp::post) add(free.hidden, taught.output[k] - free.output[k]);
          if (job_.stdp == Stdp::symmetric) add(taught.hidden, taught.output[k]), add(free.hidden, -free.output[k]);
        }
      }
    });
    apply(slp2_, dw2_, w2_.backward[0], w2_.backward.stride(), lr);
    w2_.project();
    for (Index b = 0; b < size; ++b) {
      for (Index k = 0; k < w2_.outputs; ++k)
        w2_.bias[k] += step * (shared_.taught(b).output[k] - shared_.free(b).output[k]);
    }
  }

  const NetworkJob& job_;
  Exchange<Real>& shared_;
  const int part_;
  const Index inputs_;
  const Range own_;
  const Rows<Real> copy_;
  const Panel<Real> w1_;
  OutputLayer<Real> w2_;
  Phases<Real> phases_;
  Rows<std::int32_t> lit_;  // each sample's nonzero inputs, their rates and their number
  Rows<Real> lit_rates_;
  std::vector<Index> lit_counts_;
  Rows<Real> row_;
  OuterSum<Real> dw1_, dw2_;  // dW2 is transposed, like its SLP
  Propagation<Real> slp1_, slp2_;
};

}  // namespace cola::COLA_ISA::slp
