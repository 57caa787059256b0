// One worker's part of each stage of a step. loop.h puts the stages in order.
//
// A worker owns a range of units in every layer: their weights, statistics and state. It publishes its part of h and
// its term of the outputs in two slots each, since a fast worker may be one step ahead, and works out the loss for
// itself.
#pragma once

#include "losses/all.h"
#include "online/averaging.h"
#include "online/layer.h"
#include "online/readout.h"
#include "online/wide_readout.h"

namespace cola::COLA_ISA {

// The micro-kernels of a design. Looking them up throws if one is unknown.
template <class Real>
struct StepKernels {
  std::vector<StepKernel<Real>> cells;
  LossKernel<Real> loss;

  explicit StepKernels(const Design& design) : loss(find_loss<Real>(design.loss)) {
    for (const LayerSpec& layer : design.layers) cells.emplace_back(layer.cell);
  }
};

template <class Real>
class alignas(64) Worker {
  static constexpr int lanes = kLanes<Real>;

 public:
  Worker(Workspace& space, const ModelCall& call, const StepKernels<Real>& kernels, int part, int parts)
      : call_(call),
        design_(call.design),
        settings_(call.model.settings),
        results_(call.results),
        loss_kernel_(kernels.loss),
        part_(part),
        parts_(parts),
        feed_(space, design_, call.batch),
        readout_(space, call, units_of(design_.layers.back().units, part, parts, lanes)),
        layers_(space.take<Layer<Real>>(design_.L)),
        pre_power_(space.take<double>(design_.L)),
        norms_(space.take<double>(kNormPre + design_.L)),
        scratch_(space.take<Real>(2 * call.batch.B)),
        notes_(space.take<Note>(2)),
        peers_(space.take<Peer>(parts)),
        shares_(space.take<Shared>(parts * design_.L)) {
    if (WideReadout<Real>::pays(call)) wide_readout_ = {space, call, units_of(design_.K, part, parts, lanes)};
    bool wanted_below = bool(results_.input_grad);
    for (Index l = 0; l < design_.L; ++l) {
      const Range units = units_of(design_.layers[l].units, part, parts, lanes);
      new (layers_ + l) Layer<Real>(space, call, l, kernels.cells[l], units, wanted_below);
      wanted_below |= layers_[l].trained;
      if (!wanted_below) lowest_taught_ = l + 1;
      if (!design_.layers[l].cell.stateless() || settings_.readout_decay) highest_with_memory_ = l;
    }
  }

  // Once all workers exist. Copies where the others publish, so that the loop never reads their busy cache lines.
  void introduce(const Worker* workers) {
    workers_ = workers;
    for (int p = 0; p < parts_; ++p) {
      const Worker& other = workers[p];
      peers_[p] = {{other.readout_.term(0), other.readout_.term(1)}, other.notes_};
      for (Index l = 0; l < design_.L; ++l) {
        const Layer<Real>& layer = other.layers_[l];
        shares_[l * parts_ + p] = {layer.units, {layer.h(0), layer.h(1)}, layer.down};
      }
    }
  }

  void start() {
    feed_.start();
    for (Index l = 0; l < design_.L; ++l) layers_[l].start(feed_);
    if (!wide_readout_) readout_.copy_in();
    readout_.start(feed_);
    std::copy_n(call_.model.at<Real>(design_.norms), kNormPre + design_.L, norms_);
  }

  Index live() const { return feed_.live; }
  bool scored() const { return feed_.scored_count; }
  Index lowest_taught() const { return lowest_taught_; }
  bool passes_down(Index l) const { return layers_[l].down.data; }

  // Layers without memory need not run at a step whose outputs nobody reads.
  Index highest_needed() const {
    if (needs_outputs() || results_.hidden) return design_.L - 1;
    const bool a_row_ends = feed_.length[feed_.live - 1] == feed_.t + 1;
    return a_row_ends ? design_.L - 1 : highest_with_memory_;
  }

  void read_step(Index t) {
    feed_.advance(t, [&](Index b) { retire(b); });
    if (feed_.live) feed_.read_step();
  }

  void forward(Index l) {
    Layer<Real>& layer = layers_[l];
    const auto read_state = [&](Matrix<Real> z) {
      collect(l, feed_.t - 1, z);
      for (Index b = 0; call_.batch.resets && b < feed_.live; ++b) {
        if (feed_.fresh[b]) fill_padded(z[b], layer.spec.outputs(), Real(0));
      }
    };
    const auto read_inputs = [&](Matrix<Real> z) { l ? collect(l - 1, feed_.t, z) : feed_.read_inputs(z); };
    layer.weights.fill_z(feed_.live, read_state, read_inputs);
    if (parts_ > 1 && needs_terms()) readout_.reclaim_term(feed_.t, feed_.live);
    layer.forward(feed_);
    if (results_.hidden) layer.record(feed_);
  }

  // Gives the others this worker's term of the outputs, and says whether it has met bad input.
  void publish() {
    readout_.follow(feed_, layers_[design_.L - 1].h(feed_.t));
    if (needs_terms()) readout_.form_term(feed_);
    notes_[feed_.t & 1] = {is_measured() ? readout_.power(feed_) : 0, feed_.bad()};
  }

  void measure(Index l) {
    if (is_measured() && layers_[l].trained) pre_power_[l] = layers_[l].weights.centre_and_measure(feed_);
  }

  // Sums the workers' terms into the outputs. Returns false, in all workers, if any has met bad input.
  bool read_out() {
    const Range rows = scored() ? Range{0, feed_.live} : own_rows();
    bool good = true;
    post_power_ = feed_.scored_count;
    for (int p = 0; p < parts_; ++p) {
      if (needs_terms()) readout_.add_term(peers_[p].term[feed_.t & 1], rows, p == 0);
      const Note& note = peers_[p].notes[feed_.t & 1];
      post_power_ += note.post_power;
      good &= !note.bad;
    }
    if (wide_readout_) {
      collect(design_.L - 1, feed_.t, wide_readout_.h());
      wide_readout_.write(feed_, results_.outputs);
    } else if (results_.outputs) {
      for_own_rows([&](Index b) { copy_out(readout_.e[b], design_.K, row_of(results_.outputs, b)); });
    }
    return good;
  }

  void compare() {
    const Score score = loss_kernel_(feed_.comparison(readout_.e, own_rows(), scratch_));
    loss_ += score.loss;
    error_power_ = score.error_power;
  }

  void teach(Index l) {
    Layer<Real>& layer = layers_[l];
    const Matrix<Real> g = layer.g();
    if (l == design_.L - 1) {
      readout_.pass_down(feed_.live, g);
    } else {
      layer.for_planes(layer.spec.cell.outputs, [&](Index own, Index column) {
        for (Index b = 0; b < feed_.live; ++b) {
          for (Index i = 0; i < layer.pitch; i += lanes) store(g[b] + own + i, passed_down(l + 1, b, column + i));
        }
      });
    }
    layer.teach(feed_);
  }

  void write_input_grad() {
    for_own_rows([&](Index b) {
      write_out(row_of(results_.input_grad, b), design_.D,
                [&](Index i) { return scored() ? passed_down(0, b, i) : Vec<Real>{}; });
    });
  }

  void update() {
    const double lr = settings_.lr * feed_.lr_factor;
    const StepSize sizes(design_.update == Update::normalized, design_.K, norms_, lr, feed_.scored_count, error_power_);
    const double readout_step = settings_.readout_lr_ratio * sizes.readout(post_power_);
    if (readout_.trained) readout_.update(feed_.live, 1 - settings_.weight_decay * sizes.rate(), readout_step);
    for_trained([&](Layer<Real>& layer, Index l) { layer.update(feed_, sizes, pre_power_[l]); });

    const double share = design_.averaged() && lr ? snapshot_share(norms_) : 0;
    if (!share) return;
    if (readout_.trained) readout_.snapshot(share);
    for_trained([&](Layer<Real>& layer, Index) { layer.weights.snapshot(feed_, share); });
  }

  void inspect() {
    if (feed_.bad()) {
      fault_ = kBadInput;
    } else if (has_learnt() && diverged()) {
      fault_ = kDiverged;
    }
  }

  // After all have inspected their parts. All workers reach the same verdict, and write the model if it is kOk.
  Fault finish() {
    Fault fault = kOk;
    double loss = 0;
    for (int p = 0; p < parts_; ++p) {
      if (fault != kBadInput && workers_[p].fault_ != kOk) fault = workers_[p].fault_;
      loss += workers_[p].loss_;
    }
    if (fault != kOk || !has_learnt()) return fault;

    for_trained([](Layer<Real>& layer, Index) { layer.store_model(); });
    if (readout_.trained) readout_.store_model();
    if (results_.input_grad) {
      const Range part = share_of(call_.batch.T * call_.batch.B * design_.D, part_, parts_);
      Real* grad = results_.input_grad.template at<Real>();
      const Real per_weight = 1 / weight();
      for (Index i = part.first; i < part.end; ++i) grad[i] *= per_weight;
    }
    if (part_ == 0) {
      std::copy_n(norms_, kNormPre + design_.L, call_.model.at<Real>(design_.norms));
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

  bool needs_outputs() const { return scored() || results_.outputs; }
  bool needs_terms() const { return needs_outputs() && !wide_readout_; }
  bool is_measured() const { return scored() && design_.update == Update::normalized; }

  template <class Each>
  COLA_INLINE void for_trained(Each each) {
    for (Index l = 0; l < design_.L; ++l) {
      if (layers_[l].trained) each(layers_[l], l);
    }
  }

  // The live rows whose results this worker writes.
  Range own_rows() const { return parts_ == 1 ? Range{0, feed_.live} : share_of(feed_.live, part_, parts_); }

  template <class Each>
  void for_own_rows(Each each) const {
    const Range rows = own_rows();
    for (Index b = rows.first; b < rows.end; ++b) each(b);
  }

  Real* row_of(const Array& result, Index b) const { return result.at<Real>(feed_.t, feed_.order[b]); }

  // Row b has had its last step: writes its state, and zeros for its padding.
  void retire(Index b) {
    const Index row = feed_.order[b], T = call_.batch.T;
    for (Index l = 0; l < design_.L; ++l) {
      const Matrix<Real> state{results_.state.template at<Real>(l, 0, row), call_.batch.B * design_.width};
      layers_[l].store_state(feed_, b, state);
      if (l == design_.L - 1) readout_.store_state(b, state);
    }
    if (feed_.t == T || b % parts_ != part_) return;
    const auto clear = [&](const Array& result) {
      for (Index t = feed_.t; result && t < T; ++t) std::fill_n(result.at<Real>(t, row), result.shape[2], Real(0));
    };
    clear(results_.outputs);
    clear(results_.input_grad);
    for (Index l = 0; l < design_.L; ++l) {
      clear(results_.hidden[l]);
      clear(results_.potentials[l]);
    }
  }

  // Joins all workers' parts of layer l's output at step t. Each part's padding is overwritten by the next.
  void collect(Index l, Index t, Matrix<Real> to) const {
    const LayerSpec& spec = design_.layers[l];
    for (int plane = 0; plane < spec.cell.outputs; ++plane) {
      for (int p = 0; p < parts_; ++p) {
        const Shared& shared = shares_[l * parts_ + p];
        const Index pitch = round_up(shared.units.size(), lanes);
        const Matrix<Real> h = shared.h[t & 1].from(0, plane * pitch);
        const Matrix<Real> part = to.from(0, plane * spec.units + shared.units.first);
        for (Index b = 0; b < feed_.live; ++b) copy_in(h[b], pitch, part[b]);
      }
    }
    for (Index b = 0; spec.cell.outputs > 1 && b < feed_.live; ++b) store(to[b] + spec.outputs(), Vec<Real>{});
  }

  // All workers' terms of the gradient of layer l's inputs, for one vector of one row.
  Vec<Real> passed_down(Index l, Index b, Index column) const {
    Vec<Real> sum{};
    for (int p = 0; p < parts_; ++p) sum += load(shares_[l * parts_ + p].down[b] + column);
    return Real(layers_[l].weights.scale) * sum;
  }

  bool diverged() {
    bool diverged = readout_.trained && readout_.diverged();
    for_trained([&](Layer<Real>& layer, Index) { diverged |= layer.diverged(); });
    Peak<Real> sums;
    for (Index i = 0; i < kNormPre + design_.L; ++i) sums.see(splat(Real(norms_[i])));
    sums.see(splat(Real(loss_ / weight())));
    return diverged || !sums.within(std::numeric_limits<Real>::max());
  }

  bool has_learnt() const { return call_.learning() && !feed_.live; }

  double weight() const { return feed_.total_weight > 0 ? feed_.total_weight : 1; }

  const ModelCall& call_;
  const Design& design_;
  const Settings settings_;
  const Results& results_;
  const LossKernel<Real> loss_kernel_;
  const int part_, parts_;
  Feed<Real> feed_;
  Readout<Real> readout_;
  WideReadout<Real> wide_readout_;
  Layer<Real>* layers_;
  double *pre_power_, *norms_;
  Real* scratch_;
  Note* notes_;
  Peer* peers_;
  Shared* shares_;  // [L, parts]
  const Worker* workers_ = nullptr;
  Index lowest_taught_ = 0, highest_with_memory_ = 0;
  double post_power_ = 0, error_power_ = 0, loss_ = 0;
  Fault fault_ = kOk;
};

}  // namespace cola::COLA_ISA
