// One part's work in each stage of a step. kernels/conv.cpp puts the stages in order. Compare reference/conv_rnn.py.
//
// A part owns some rows of the batch, with all their maps. The readout, the loss and the step sizes are cheap, so every
// part works them out for all rows. The model is written only once the whole call has succeeded.
#pragma once

#include "conv/cell.h"
#include "conv/encoder.h"
#include "online/averaging.h"
#include "online/readout.h"

namespace cola::COLA_ISA::conv {

template <class Real>
class alignas(64) Worker {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;

 public:
  Worker(Workspace& space, const Shared<Real>& shared, int part)
      : shared_(shared),
        job_(shared.job),
        head_(job_.head),
        seat_{part, shared.parts},
        B_(head_.batch.B),
        H_(shared.kernels.back().outs),
        layers_(make_layers(space)),
        input_(layers_[job_.encoder.size()]),
        recurrent_(layers_[shared.kernels.size() - 1]),
        feed_(space, head_.design, head_.batch),
        readout_(space, head_, {0, H_}),
        encoder_(space, job_, seat_, layers_),
        cell_(space, job_, seat_, input_.geometry.out()),
        g_(space.matrix<Real>(B_, H_)),
        trace_(space.matrix<Real>(kStateR + 1, H_)),
        steps_(space.take<Real>(H_)),
        scratch_(space.take<Real>(2 * B_)) {
    showing_.unit_steps = space.take<Real>(H_);
    showing_.w = space.take<double>(B_);
    if (job_.still && head_.learning()) delta_sum_ = packed_matrix<Real>(space, images(B_) * input_.positions, H_);
  }

  // Once all workers exist.
  void introduce(const Worker* workers) {
    workers_ = workers;
    for (std::size_t l = 0; l < shared_.kernels.size(); ++l) {
      for (int p = 0; p < seat_.parts; ++p) layers_[l].gradients[p] = workers[p].layers_[l].gradient;
    }
  }

  void start() {
    feed_.start();
    readout_.copy_in();
    readout_.start(feed_);
    encoder_.start();
    cell_.start(feed_);
    std::copy_n(head_.model.at<Real>(head_.design.norms), kNormPre + 1, norms_);
    for (std::size_t l = 0; l < shared_.kernels.size(); ++l) {
      shared_.kernels[l].copy_in(seat_.part);
      layers_[l].start();
    }
    if (delta_sum_.data) std::fill_n(delta_sum_.data, images(B_) * input_.positions * delta_sum_.stride, Real(0));
    begin_showing();
  }

  bool live() const { return feed_.live; }
  bool scored() const { return feed_.scored_count; }
  bool has_shown() const { return showing_.steps; }

  void read_step(Index t) {
    if (job_.still && t == 0) {
      encoder_.forward(0, feed_.order, images(B_));
      input_.forward(images(B_));
    }
    feed_.advance(t, [&](Index b) { retire(b); });
    if (feed_.live) feed_.read_step();
  }

  void forward() {
    const Index count = images(feed_.live), F = job_.input_kernel.weight.shape[3];
    if (!job_.still) encoder_.forward(feed_.t, feed_.order, count);
    for (Index image = 0; image < count; ++image) {
      if (feed_.fresh[seat_.row(image)]) cell_.reset(image);
      if (job_.still) recurrent_.x_power[image] = 0;
      if (skips_recurrence()) continue;
      const Matrix<Real> h = cell_.h.from(image * input_.positions);
      const auto value = [&](Index position, Index i) COLA_LAMBDA { return load(h[position] + i); };
      recurrent_.x_power[image] += recurrent_.fill(image, job_.still ? 0 : F, H_, value);
    }
    if (!skips_recurrence()) recurrent_.forward(count);
    const bool has_two_terms = job_.still && !skips_recurrence();
    cell_.activate(count, input_.y, has_two_terms ? &recurrent_.y : nullptr, input_.kernel.bias(),
                   shared_.means[feed_.t & 1]);
    bad_[feed_.t & 1] = saw_bad_input();
  }

  // Returns false, in all parts, if any has met bad input.
  bool read_out() {
    for (int p = 0; p < seat_.parts; ++p) {
      if (workers_[p].bad_[feed_.t & 1]) return false;
    }
    readout_.follow(feed_, shared_.means[feed_.t & 1]);
    readout_.form_term(feed_);
    readout_.add_term(readout_.term(feed_.t), {0, feed_.live}, true);
    for (Index b = seat_.part; head_.results.outputs && b < feed_.live; b += seat_.parts) {
      copy_out(readout_.e[b], head_.design.K, head_.results.outputs.at<Real>(feed_.t, feed_.order[b]));
    }
    return true;
  }

  // The loss, delta and the recurrent kernel's gradient. With frames, those of all other kernels too.
  void backward() {
    const Index count = images(feed_.live);
    const Score score = shared_.loss(feed_.comparison(readout_.e, {0, feed_.live}, scratch_));
    loss_ += score.loss;
    error_power_ = score.error_power;
    readout_.pass_down(feed_.live, g_);
    if (!has_shown()) fill_padded(input_.bias_gradient(), H_, Real(0));
    cell_.teach(feed_, g_, input_.bias_gradient());

    for (Index b = 0; b < feed_.live; ++b) showing_.w[b] += feed_.w[b];
    pre_power_ = 0;
    for (Index image = 0; image < count; ++image) {
      if (!feed_.scored[seat_.row(image)]) continue;
      pre_power_ += 1 + input_.patch_power(image) + (job_.still ? recurrent_.patch_power(image) : 0);
    }
    if (!job_.still) return backward_to_images(feed_.t, count, cell_.delta());

    if (!skips_recurrence()) recurrent_.backward(count, cell_.delta());
    fill_padded(recurrent_.bias_gradient(), H_, Real(0));
    const Real* delta = cell_.delta().data;
    for (Index i = 0; i < count * input_.positions * delta_sum_.stride; i += lanes)
      store(delta_sum_.data + i, load(delta_sum_.data + i) + load(delta + i));
  }

  void update() {
    const Settings& settings = head_.model.settings;
    const bool normalized = head_.design.update == Update::normalized;
    const Index n = feed_.scored_count;
    const StepSize sizes(normalized, head_.design.K, norms_, settings.lr * feed_.lr_factor, n, error_power_);
    const double shrink = 1 - settings.weight_decay * sizes.rate();
    const double readout_step = settings.readout_lr_ratio * sizes.readout(n + readout_.power(feed_));
    if (readout_.trained) readout_.update(feed_.live, shrink, readout_step);

    double pre_power = 0;
    for (int p = 0; p < seat_.parts; ++p) pre_power += workers_[p].pre_power_;
    const double per_position = normalized ? 1 / std::sqrt(double(input_.positions)) : 1;
    cell_.find_steps(cells(), sizes.units<Real>(0, pre_power, per_position), steps_);
    cell_.track_alpha(cells(), feed_);

    ++showing_.steps;
    showing_.rate += sizes.rate();
    showing_.shrink *= shrink;
    for (Index i = 0; i < H_; ++i) showing_.unit_steps[i] += steps_[i];
    if (!job_.still) return end_showing(feed_.live);
    recurrent_.update(seat_.part, skips_recurrence() ? 0 : seat_.active_among(feed_.live), steps_, shrink);
  }

  void track_mu() { cell_.track_mu(cells(), feed_); }

  // After the last step: the input's kernel and the encoder learn from the stills' summed signal.
  void backward_to_stills() { backward_to_images(0, images(B_), delta_sum_); }
  void end_showing_of_stills() { end_showing(B_); }

  void inspect() {
    if (saw_bad_input()) {
      fault_ = kBadInput;
    } else if (has_learnt() && diverged()) {
      fault_ = kDiverged;
    }
  }

  // After all have inspected their parts. All reach the same verdict, and write the model if it is kOk.
  Fault finish() const {
    Fault fault = kOk;
    for (int p = 0; p < seat_.parts; ++p) {
      if (fault != kBadInput && workers_[p].fault_ != kOk) fault = workers_[p].fault_;
    }
    if (fault != kOk || !has_learnt()) return fault;
    if (const Array& grad = job_.input_grad) {
      const Range own =
          share_of(grad.shape[0] * B_ * grad.shape[2] * grad.shape[3] * grad.shape[4], seat_.part, seat_.parts);
      for (Index i = own.first; i < own.end; ++i) grad.at<Real>()[i] /= weight();
    }
    if (seat_.part == 0) *head_.results.loss.at<Real>() = loss_ / weight();
    if (feed_.total_weight > 0) store_model();
    return kOk;
  }

 private:
  Layer<Real>* make_layers(Workspace& space) const {
    const Index depth = job_.encoder.size();
    Layer<Real>* layers = space.take<Layer<Real>>(shared_.kernels.size());
    bool wanted_below = bool(job_.input_grad);
    for (Index l = 0; l < Index(shared_.kernels.size()); ++l) {
      const Kernel<Real>& kernel = shared_.kernels[l];
      const Index from_below = l < depth ? kernel.ins : l == depth ? job_.input_kernel.weight.shape[3] : 0;
      Geometry geometry;
      geometry.in = shared_.inputs[l];
      geometry.out_channels = kernel.outs;
      geometry.stride = l < depth ? 2 : 1;
      geometry.passed_down = wanted_below ? from_below : 0;
      geometry.images = images(B_);
      new (layers + l) Layer<Real>(space, kernel, geometry, head_.learning(), seat_.parts);
      wanted_below |= kernel.trained;
    }
    return layers;
  }

  Index images(Index rows) const { return seat_.images_among(rows); }
  auto cells() const {
    return [this](int p) -> const Cell<Real>& { return workers_[p].cell_; };
  }

  // Stills have a recurrent convolution of its own, which has nothing to read at the start.
  bool skips_recurrence() const { return job_.still && feed_.t == 0 && !job_.state; }

  void begin_showing() {
    showing_ = {0, 0, 1, showing_.unit_steps, showing_.w};
    fill_padded(showing_.unit_steps, H_, Real(0));
    std::fill_n(showing_.w, B_, 0.0);
  }

  void backward_to_images(Index t, Index count, Matrix<Real> delta) {
    input_.backward(count, delta);
    encoder_.backward(t, feed_.order, count, showing_);
  }

  // Updates the input's kernel and the encoder from the first `rows`. That is one update for the average.
  void end_showing(Index rows) {
    const Index active = seat_.active_among(rows);
    const Index scored_rows = std::count_if(showing_.w, showing_.w + rows, [](double w) { return w > 0; });
    scale_padded(showing_.unit_steps, H_, Real(1) / showing_.steps);
    input_.update(seat_.part, active, showing_.unit_steps, showing_.shrink);
    encoder_.update([&](int p) -> const Encoder<Real>& { return workers_[p].encoder_; }, active, scored_rows, showing_);
    const double share = head_.design.averaged() && showing_.rate > 0 ? snapshot_share(norms_) : 0;
    if (share) {
      if (readout_.trained) readout_.snapshot(share);
      for (const Kernel<Real>& kernel : shared_.kernels) kernel.snapshot(seat_.part, share);
    }
    if (job_.showing && seat_.part == 0) report_showing(share);
    begin_showing();
  }

  void report_showing(double share) const {
    Real* to = job_.showing.at<Real>();
    to[cola::conv::kShowingCount] = showing_.steps;
    to[cola::conv::kShowingRate] = showing_.rate;
    to[cola::conv::kShowingShare] = share;
    for (Index b = 0; b < B_; ++b) to[cola::conv::kShowingWeights + feed_.order[b]] = showing_.w[b];
  }

  // Row b has had its last step: writes its state, and zeros for its padding.
  void retire(Index b) {
    if (b % seat_.parts != seat_.part) return;
    readout_.store_state(b, trace_);
    cell_.store_state(feed_, b / seat_.parts, trace_[kStateR]);
    for (Index t = feed_.t; head_.results.outputs && t < head_.batch.T; ++t)
      std::fill_n(head_.results.outputs.at<Real>(t, feed_.order[b]), head_.design.K, Real(0));
  }

  bool saw_bad_input() const { return feed_.bad() || encoder_.saw_bad_input() || cell_.saw_bad_state(); }
  bool has_learnt() const { return head_.learning() && !feed_.live; }
  double weight() const { return feed_.total_weight > 0 ? feed_.total_weight : 1; }

  bool diverged() const {
    Peak<Real> sums;
    for (double norm : norms_) sums.see(splat(Real(norm)));
    sums.see(splat(Real(loss_ / weight())));
    cell_.show_stats(sums);
    encoder_.show_norms(sums);
    bool diverged = !sums.within(std::numeric_limits<Real>::max()) || (readout_.trained && readout_.diverged());
    for (const Kernel<Real>& kernel : shared_.kernels) diverged |= kernel.diverged(seat_.part);
    return diverged;
  }

  void store_model() const {
    for (const Kernel<Real>& kernel : shared_.kernels) kernel.copy_out(seat_.part);
    if (seat_.part > 0) return;
    if (readout_.trained) readout_.store_model();
    cell_.store_stats();
    encoder_.store_norms();
    std::copy_n(norms_, kNormPre + 1, head_.model.at<Real>(head_.design.norms));
  }

  const Shared<Real>& shared_;
  const Job& job_;
  const ModelCall& head_;
  const Seat seat_;
  const Index B_, H_;
  Layer<Real>* const layers_;
  Layer<Real>&input_, &recurrent_;  // with frames, they are the same
  Feed<Real> feed_;
  Readout<Real> readout_;
  Encoder<Real> encoder_;
  Cell<Real> cell_;
  Showing<Real> showing_;
  Matrix<Real> g_, trace_, delta_sum_;
  Real *steps_, *scratch_;
  const Worker* workers_ = nullptr;
  double norms_[kNormPre + 1], pre_power_ = 0, error_power_ = 0, loss_ = 0;
  bool bad_[2] = {};  // by the step's parity
  Fault fault_ = kOk;
};

}  // namespace cola::COLA_ISA::conv
