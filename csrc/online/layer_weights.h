// One thread's columns of a layer's whole weight, [W_hh W_xh b], and the sums that they form.
#pragma once

#include "online/centring.h"
#include "online/synapses.h"
#include "online/tokens.h"

namespace cola::COLA_ISA {

template <class Real>
class LayerWeights {
  static constexpr int lanes = kLanes<Real>;

 public:
  double scale = 1;

  LayerWeights(Workspace& space, const ModelCall& call, Index index, Range units, bool trained, bool passes_down)
      : spec_(call.design.layers[index]), writes_centre_(units.first == 0) {
    const CellSpec& cell = spec_.cell;
    const Index split = spec_.recurrent_rows(), first_row = cell.separate_sums ? split : 0;
    const auto rows = [&](Index first, Index end) {
      WeightColumns<Real> columns;
      columns.weight = call.model.at<Real>(spec_.slots.weight);
      columns.lead = trained ? call.model.at<Real>(spec_.slots.lead) : nullptr;
      columns.rows = end - first;
      columns.row_stride = spec_.weight_columns();
      columns.planes = cell.gates;
      columns.plane_stride = spec_.units;
      columns.width = units.size();
      return columns.from(first * columns.row_stride + units.first);
    };
    const Index diagonal = cell.self_connections || !split ? -1 : units.first;
    main_ = {space,
             rows(first_row, spec_.tokens ? split : spec_.weight_rows()),
             call.batch,
             {trained, passes_down, cell.sparse, cell.separate_sums ? -1 : diagonal}};
    if (cell.separate_sums) recurrent_ = {space, rows(0, split), call.batch, {trained, false, cell.sparse, diagonal}};
    if (spec_.tokens) tokens_ = {space, rows(split, spec_.weight_rows()), units.first, call.batch, trained};
    if (trained && spec_.centre != kAbsent) {
      centre_ = {space, call.model.at<Real>(spec_.centre), spec_.centred_rows, main_.rows()};
    }
    inputs_at_ = split - first_row;
    rows_ = call.batch.B;
    bias_input_ = space.take<Real>(rows_);
    const Index sums = cell.gates * round_up(units.size(), lanes);
    if (cell.gates > 1) x_ = space.matrix<Real>(rows_, sums);
    if (cell.separate_sums) recurrent_x_ = space.matrix<Real>(rows_, sums);
  }

  void copy_in() {
    main_.copy_in();
    recurrent_.copy_in();
    tokens_.start();
    if (centre_) centre_.copy_in();
    std::fill_n(bias_input_, rows_, Real(1));
  }

  // Fills z = [h_prev u 1]. Both calls write rows that are padded with zeros, and are made only where needed.
  template <class ReadState, class ReadInputs>
  COLA_INLINE void fill_z(Index live, ReadState read_state, ReadInputs read_inputs) {
    const Matrix<Real> z = main_.next_z(live);
    if (spec_.cell.recurrent) read_state(recurrent_ ? recurrent_.next_z(live) : z);
    if (spec_.tokens) return;
    read_inputs(z.from(0, inputs_at_));
    for (Index b = 0; b < live; ++b) store(z[b] + main_.rows() - 1, Vec<Real>{1});
  }

  // Calls done(units, x, recurrent x) for each panel, while its sums are in the cache. With one gate they are formed in
  // `h`, so that the product hides the wait for lines that other threads have been reading.
  template <class Done>
  COLA_INLINE void form_sums(const Feed<Real>& feed, Matrix<Real> h, Done done) {
    main_.start_product(feed.live);
    if (recurrent_) recurrent_.start_product(feed.live);
    const Matrix<Real> sums = x_.data ? x_ : h, recurrent_sums = recurrent_ ? recurrent_x_ : sums;
    // With few rows, one call for all units lets the processor overlap their long chains of dependent operations.
    const bool few_rows = feed.live <= kFewRows;
    Range units;
    for (Index p = 0; p < main_.panel_count(); ++p) {
      units = main_.panel_units(p);
      const Index column = units.first * spec_.cell.gates;
      const Matrix<Real> x = sums.from(0, column), recurrent_x = recurrent_sums.from(0, column);
      main_.multiply(p, feed.live, scale, x);
      if (recurrent_) recurrent_.multiply(p, feed.live, scale, recurrent_x);
      if (spec_.tokens) tokens_.forward(feed, x, units, scale);
      if (!few_rows) done(units, x, recurrent_x);
    }
    if (few_rows) done(Range{0, units.end}, sums, recurrent_sums);
    main_.finish_product();
    if (recurrent_) recurrent_.finish_product();
  }

  // Centres z for the update, and returns the sum of |z|^2 over the scored rows. A token and its bias add 1 each.
  double centre_and_measure(const Feed<Real>& feed) {
    double power = centre_ ? centre_.apply(feed, main_.z(), bias_input_) : scored_power(feed, main_.z(), main_.rows());
    if (recurrent_) power += scored_power(feed, recurrent_.z(), recurrent_.rows());
    return power + (spec_.tokens ? 2 * feed.scored_count : 0);
  }

  // Where the signal goes for pass_down or update: [live, sums], with each vector of units' gates side by side.
  Matrix<Real> change(bool recurrent) const { return (recurrent ? recurrent_ : main_).next_change(); }

  // This thread's term of the gradient of the layer's inputs, without the scale.
  void pass_down(Index live, Matrix<Real> g) { main_.pass_down(change(false), live, inputs_at_, spec_.inputs, g); }

  void decay(double factor) {
    scale *= factor;
    if (scale > 0.5) return;
    main_.rescale(scale);
    recurrent_.rescale(scale);
    tokens_.rescale(scale);
    scale = 1;
  }

  void update(const Feed<Real>& feed) {
    if (spec_.tokens) tokens_.update(feed, change(false), bias_input_);
    main_.update(feed.live);
    if (recurrent_) recurrent_.update(feed.live);
  }

  void snapshot(const Feed<Real>& feed, double share) {
    main_.snapshot(scale, share);
    recurrent_.snapshot(scale, share);
    tokens_.snapshot(scale, share);
    if (centre_) centre_.move(feed, main_.z(), share);
  }

  bool within_limit() {
    Peak<Real> peak;
    main_.show(peak);
    recurrent_.show(peak);
    tokens_.show(peak);
    return peak.within(kLimit / scale);
  }

  void copy_out() {
    main_.copy_out(scale - 1);
    recurrent_.copy_out(scale - 1);
    if (spec_.tokens) tokens_.copy_out(scale - 1);
    if (centre_ && writes_centre_) centre_.copy_out();
  }

 private:
  static constexpr Index kFewRows = 4;

  const LayerSpec& spec_;
  bool writes_centre_;
  Index inputs_at_, rows_;
  Synapses<Real> main_;       // all rows that are in neither of the next two
  Synapses<Real> recurrent_;  // W_hh, where the cell takes its sums apart
  Tokens<Real> tokens_;
  Centre<Real> centre_;
  Real* bias_input_;  // per row
  Matrix<Real> x_, recurrent_x_;
};

}  // namespace cola::COLA_ISA
