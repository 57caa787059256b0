// One worker's part of each stage of a step. loop.h puts the stages in order.
//
// A worker owns a range of hidden units in every layer: their weights, statistics and state. It works on copies, and
// writes the model only once the whole call has succeeded. It publishes its part of h and its term of the outputs in
// two slots each, since a fast worker may be one step ahead, and works out the loss for itself.
#pragma once

#include "online/layer.h"
#include "online/losses.h"
#include "online/readout.h"

namespace cola::COLA_ISA {

template <class Real>
class Worker;

// What the workers of one model share.
template <class Real>
struct Crew {
  const Design& design;
  const Model &model, &target;  // read from, and written to
  const Batch& batch;
  const Results& results;
  int size;
  Worker<Real>* workers;
};

template <class Real>
class alignas(64) Worker {
  static constexpr int lanes = kLanes<Real>;

 public:
  Worker(Workspace& space, const Crew<Real>& crew, int rank)
      : crew_(crew),
        design_(crew.design),
        settings_(crew.model.settings),
        results_(crew.results),
        rank_(rank),
        feed_(space, design_, crew.batch),
        readout_(space, design_, crew.batch, own_units(), settings_.readout_decay),
        layers_(space.take<Layer<Real>>(design_.L)),
        pre_power_(space.take<double>(design_.L)),
        norms_(space.take<double>(kNormPre + design_.L)),
        scratch_(space.take<Real>(2 * crew.batch.B)),
        notes_(space.take<Note>(2)),
        peers_(space.take<Peer>(crew.size)),
        shares_(space.take<Shared>(crew.size * design_.L)) {
    for (Index l = 0; l < design_.L; ++l) {
      new (layers_ + l) Layer<Real>(space, design_, crew.batch, l, own_units(), l > 0 || bool(results_.input_grad));
    }
  }

  // Once all workers exist. Copies where the others publish, so that the loop never reads their busy cache lines.
  void introduce(Worker* workers) {
    crew_.workers = workers;
    for (int p = 0; p < crew_.size; ++p) {
      const Worker& other = crew_.workers[p];
      peers_[p] = {{other.readout_.term(0), other.readout_.term(1)}, other.notes_};
      for (Index l = 0; l < design_.L; ++l) {
        const Layer<Real>& layer = other.layers_[l];
        shares_[l * crew_.size + p] = {layer.units, {layer.h(0), layer.h(1)}, layer.down};
      }
    }
  }

  void start() {
    feed_.start();
    for (Index l = 0; l < design_.L; ++l) layers_[l].load_from(crew_.model, feed_);
    readout_.load_from(crew_.model, feed_);
    std::copy_n(static_cast<const Real*>(crew_.model.norms), kNormPre + design_.L, norms_);
  }

  Index live() const { return feed_.live; }
  bool scored() const { return feed_.scored_count; }
  bool passes_down(Index l) const { return layers_[l].down.data; }

  void read_step(Index t) {
    feed_.advance(t, [&](Index b) { retire(b); });
    if (feed_.live) feed_.read_step();
  }

  void forward(Index l) {
    Layer<Real>& layer = layers_[l];
    const Index H = design_.H, live = feed_.live, columns = layer.synapses.z_columns();
    const Matrix<Real> z = z_ = layer.synapses.next_z(live);
    collect(l, feed_.t - 1, z);
    for (Index b = 0; crew_.batch.resets && b < live; ++b) {
      if (feed_.fresh[b]) fill_padded(z[b], H, Real(0));
    }
    if (columns > H) {
      l ? collect(l - 1, feed_.t, z.from(0, H)) : feed_.read_inputs(z.from(0, H));
      for (Index b = 0; b < live; ++b) store(z[b] + columns - 1, Vec<Real>{1});
    }
    if (crew_.size > 1) readout_.reclaim_term(feed_.t, live);
    layer.forward(feed_, z, scale_);
    if (results_.hidden) layer.record(feed_, results_);
  }

  // Tells the others, with this worker's term of the outputs, whether it has met bad input.
  void publish() {
    readout_.forward(feed_, layers_[design_.L - 1].h(feed_.t));
    const bool measured = design_.normalized && feed_.scored_count;
    notes_[feed_.t & 1] = {measured ? readout_.power(feed_) : 0, feed_.bad()};
  }

  // |z|^2 for the step size. Where z stops after h, a token and the bias add 1 each.
  void measure(Index l) {
    if (!design_.normalized || !feed_.scored_count) return;
    const Index columns = layers_[l].synapses.z_columns();
    pre_power_[l] = scored_power(feed_, z_, columns) + (columns == design_.H ? 2 * feed_.scored_count : 0);
  }

  // Sums the workers' terms into the outputs. All workers return the same: false after bad input.
  bool read_out() {
    const Range rows = feed_.scored_count ? share_of(feed_.live, 0, 1) : own_rows();
    bool bad = false;
    post_power_ = feed_.scored_count;
    for (int p = 0; p < crew_.size; ++p) {
      readout_.add_term(peers_[p].term[feed_.t & 1], rows.first, rows.end, scale_, p == 0);
      const Note& note = peers_[p].notes[feed_.t & 1];
      post_power_ += note.post_power;
      bad |= note.bad;
    }
    if (results_.outputs)
      for_own_rows([&](Index b) { copy_out(readout_.e[b], design_.K, row_of(results_.outputs, b)); });
    return !bad;
  }

  void compare() {
    const Score score = design_.classes ? cross_entropy(feed_, readout_.e, design_.K, own_rows(), scratch_)
                                        : squared_error(feed_, readout_.e, design_.K, own_rows());
    loss_ += score.loss, error_power_ = score.error_power;
  }

  void teach(Index l) {
    Layer<Real>& layer = layers_[l];
    const Matrix<Real> g = layer.g();
    if (l == design_.L - 1) {
      readout_.pass_down(feed_.live, scale_, g);
    } else {
      for (Index b = 0; b < feed_.live; ++b) {
        for (Index i = 0; i < layer.units.size(); i += lanes)
          store(g[b] + i, passed_down(l + 1, b, layer.units.first + i));
      }
    }
    layer.teach(feed_, settings_);
    if (passes_down(l)) layer.pass_down(feed_.live);
  }

  void write_input_grad() {
    for_own_rows([&](Index b) {
      write_out(row_of(results_.input_grad, b), design_.D,
                [&](Index i) { return scored() ? passed_down(0, b, i) : Vec<Real>{}; });
    });
  }

  void update() {
    const StepSize steps(design_, norms_, settings_.lr * feed_.lr_factor, feed_.scored_count, error_power_);
    scale_ *= 1 - settings_.weight_decay * steps.rate();
    if (!(scale_ > 0.5)) {
      for (Index l = 0; l < design_.L; ++l) layers_[l].synapses.rescale(scale_);
      readout_.rescale(scale_);
      scale_ = 1;
    }
    readout_.update(feed_.live, settings_.readout_lr_ratio * steps.readout(post_power_), scale_);
    for (Index l = 0; l < design_.L; ++l) layers_[l].update(feed_, steps.units<Real>(l, pre_power_[l], -1 / scale_));
  }

  void inspect() { fault_ = feed_.bad() ? kBadInput : has_learnt() && diverged() ? kDiverged : kOk; }

  // After all have inspected their parts. All workers reach the same verdict.
  Fault finish() {
    Fault fault = kOk;
    double loss = 0;
    for (int p = 0; p < crew_.size; ++p) {
      if (fault != kBadInput && crew_.workers[p].fault_ != kOk) fault = crew_.workers[p].fault_;
      loss += crew_.workers[p].loss_;
    }
    if (fault != kOk || !has_learnt()) return fault;

    for (Index l = 0; l < design_.L; ++l) layers_[l].store_to(crew_.target, scale_ - 1);
    readout_.store_to(crew_.target, scale_ - 1);
    if (results_.input_grad) {
      const Range part = share_of(crew_.batch.T * crew_.batch.B * design_.D, rank_, crew_.size);
      Real* grad = results_.input_grad.template at<Real>();
      const Real per_weight = 1 / weight();
      for (Index i = part.first; i < part.end; ++i) grad[i] *= per_weight;
    }
    if (rank_ == 0) {
      std::copy_n(norms_, kNormPre + design_.L, static_cast<Real*>(crew_.target.norms));
      *results_.loss.template at<Real>() = loss / weight();
    }
    return kOk;
  }

 private:
  struct alignas(64) Note {
    double post_power;
    bool bad;
  };
  struct Peer {
    Matrix<Real> term[2];
    const Note* notes;
  };
  struct Shared {
    Range units;
    Matrix<Real> h[2], down;
  };

  Range own_units() const { return units_of(design_.H, rank_, crew_.size, lanes); }

  // The live rows whose results this worker writes.
  Range own_rows() const { return share_of(feed_.live, rank_, crew_.size); }

  template <class Each>
  void for_own_rows(Each each) const {
    const Range rows = own_rows();
    for (Index b = rows.first; b < rows.end; ++b) each(b);
  }

  Real* row_of(const Array& result, Index b) const { return result.at<Real>(feed_.t, feed_.order[b]); }

  // Row b has had its last step: writes its state, and zeros for its padding.
  void retire(Index b) {
    const Index row = feed_.order[b];
    for (Index l = 0; l < design_.L; ++l) {
      const Matrix<Real> state{results_.state.template at<Real>(l, 0, row), crew_.batch.B * design_.H};
      layers_[l].store_state(feed_, b, state);
      if (l == design_.L - 1) readout_.store_state(b, state);
    }
    if (b % crew_.size != rank_ || feed_.t == crew_.batch.T) return;
    const auto clear = [&](const Array& result) {
      for (Index t = feed_.t; result && t < crew_.batch.T; ++t)
        std::fill_n(result.at<Real>(t, row), result.shape[2], Real(0));
    };
    clear(results_.outputs), clear(results_.input_grad);
    for (Index l = 0; l < design_.L; ++l) clear(results_.hidden[l]), clear(results_.potentials[l]);
  }

  // Joins all workers' parts of layer l's output at step t.
  void collect(Index l, Index t, Matrix<Real> to) const {
    for (int p = 0; p < crew_.size; ++p) {
      const Shared& shared = shares_[l * crew_.size + p];
      const Matrix<Real> h = shared.h[t & 1], part = to.from(0, shared.units.first);
      const Index count = round_up(shared.units.size(), lanes);
      for (Index b = 0; b < feed_.live; ++b) copy_in(h[b], count, part[b]);
    }
  }

  // All workers' terms of the gradient of layer l's input, for one vector of one row.
  Vec<Real> passed_down(Index l, Index b, Index column) const {
    Vec<Real> sum{};
    for (int p = 0; p < crew_.size; ++p) sum += load(shares_[l * crew_.size + p].down[b] + column);
    return Real(scale_) * sum;
  }

  bool diverged() {
    Peak<Real> scaled, unscaled, stats;
    for (Index l = 0; l < design_.L; ++l) layers_[l].finish(scaled, stats);
    readout_.finish(scaled, unscaled);
    for (Index i = 0; i < kNormPre + design_.L; ++i) stats.see(splat(Real(norms_[i])));
    stats.see(splat(Real(loss_ / weight())));
    return !scaled.within(kLimit / scale_) || !unscaled.within(kLimit) ||
           !stats.within(std::numeric_limits<Real>::max());
  }

  bool has_learnt() const { return crew_.batch.targets && !feed_.live; }

  double weight() const { return feed_.total_weight > 0 ? feed_.total_weight : 1; }

  Crew<Real> crew_;
  const Design& design_;
  const Settings settings_;
  const Results& results_;
  const int rank_;
  Feed<Real> feed_;
  Readout<Real> readout_;
  Layer<Real>* layers_;
  double *pre_power_, *norms_;
  Real* scratch_;
  Note* notes_;
  Peer* peers_;
  Shared* shares_;  // [L, workers]
  Matrix<Real> z_;  // of the layer that has just gone forward
  double scale_ = 1, post_power_ = 0, error_power_ = 0, loss_ = 0;
  Fault fault_ = kOk;
};

}  // namespace cola::COLA_ISA
