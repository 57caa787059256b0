// One thread's columns of a layer's weights: a working copy, its product with z = [h_prev u 1], and its update.
//
// Three things save passes over the weights:
// - The true weights are `scale` times those stored here, so weight decay only changes that one number.
// - An update waits until the next product, which then finds each panel in the cache.
// - With few rows, updates are held back for several steps and applied as one. That is exact, since
//   z (W + Z^T D) = z W + (z Z^T) D for the held rows Z and D.
#pragma once

#include "common/product.h"
#include "common/rows.h"
#include "online/events.h"
#include "online/tokens.h"

namespace cola::COLA_ISA {

template <class Real>
class Synapses {
 public:
  // With `passes_down`, pass_down will be called, which needs every update applied.
  Synapses(Workspace& space, const Design& design, const Batch& batch, Index layer, Range units, bool passes_down)
      : units_(units),
        H_(design.H),
        looks_up_(design.tokens && layer == 0),
        spiking_(design.spiking()),
        rows_(looks_up_ ? H_ : design.weight_rows(layer)) {
    if (looks_up_) tokens_ = Tokens<Real>(space, design, batch, units);
    const Index vectors = ceil_div(units.size(), lanes), bytes = rows_ * units.size() * sizeof(Real);
    // Copying pays through the products that follow; short inference reads the weights where they are.
    const bool brief = !batch.targets && batch.T * batch.B < 16;

    if (!spiking_ && !passes_down && bytes > kHoldFromBytes) most_held_ = bytes > kHoldMoreFromBytes ? kMostHeld : 8;
    panel_count_ = ceil_div(vectors, kTileVectors);
    panels_ = space.take<Panel>(panel_count_);
    for (Index p = 0; p < panel_count_; ++p) {
      const Range share = share_of(vectors, p, panel_count_);
      const Index first = share.first * lanes, stride = share.size() * lanes;
      const Index width = std::min(stride, units.size() - first);
      panels_[p] = {{brief && width == stride ? nullptr : space.take<Real>(rows_ * stride), stride}, first, width};
    }
    const Index capacity = std::max(batch.B, most_held_);
    for (Matrix<Real>* z : {&held_z_, &spare_z_}) *z = space.matrix<Real>(capacity, rows_ + lanes);
    if (batch.targets) held_d_ = space.matrix<Real>(capacity, units.size());
    if (most_held_) overlap_ = space.matrix<Real>(kMostHeld, kMostHeld);
    if (spiking_) events_ = Events<Real>(space, batch.B, rows_);
  }

  void load_from(Real* weights) {
    for_panels([&](Panel& panel) {
      const Matrix<Real> source{weights + units_.first + panel.first, H_};
      for (Index j = 0; panel.w.data && j < rows_; ++j) copy_in(source[j], panel.width, panel.w[j]);
      if (!panel.w.data) panel.w = source;
    });
    if (looks_up_) tokens_.load_from(weights + H_ * H_);
  }

  // Where the caller puts z for the next product, padded with zeros.
  Matrix<Real> next_z(Index live) {
    due_ = 2 * live > most_held_ || held_ + live > most_held_;
    return z_ = due_ ? spare_z_ : held_z_.from(held_);
  }

  Index z_columns() const { return rows_; }

  // x = z W, a panel at a time. Calls done(first unit, width) after each, while it is in the cache.
  template <class Done>
  void forward(const Feed<Real>& feed, Matrix<Real> x, Real scale, Done done) {
    const Index live = feed.live;
    sparse_ = spiking_ && events_.find(z_, live, rows_);
    if (held_ && !due_) dot_products(z_, held_z_, overlap_, live, held_, rows_, Mode::assign);
    for_panels([&](const Panel& panel) {
      const Matrix<Real> out = x.from(0, panel.first);
      if (due_) apply_held(panel);
      if (sparse_) {
        events_.gather(panel.w, out, panel.width, scale);
      } else {
        product(plain(z_), panel.w, out, live, panel.width, rows_, Mode::assign, scale);
      }
      if (held_ && !due_)
        product(plain(overlap_), held_d_.from(0, panel.first), out, live, panel.width, held_, Mode::add, scale);
      if (looks_up_) tokens_.forward(feed, out, panel.first, panel.width, scale);
      done(panel.first, panel.width);
    });
    if (due_) std::swap(held_z_, spare_z_), held_ = 0;
  }

  // This thread's term of d W_xh, without the scale: [live, inputs].
  void pass_down(Matrix<Real> d, Index live, Matrix<Real> g) {
    for_panels([&](const Panel& panel) {
      const Mode mode = panel.first ? Mode::add : Mode::assign;
      dot_products(d.from(0, panel.first), panel.w.from(H_), g, live, rows_ - H_ - 1, panel.width, mode);
    });
  }

  // The caller fills next_change with D, [live, units], and then calls update for W += z^T D.
  Matrix<Real> next_change() const { return held_d_.from(held_); }

  void update(const Feed<Real>& feed) {
    if (looks_up_) tokens_.update(feed, next_change());
    if (!sparse_) return void(held_ += feed.live);
    for_panels([&](const Panel& panel) {
      events_.scatter(panel.w, next_change().from(0, panel.first), panel.width);
      clear_diagonal(panel);
    });
  }

  void rescale(Real factor) {
    tokens_.rescale(factor);
    for_panels([&](const Panel& panel) { scale_padded(panel.w.data, rows_ * panel.w.stride, factor); });
    for (Index k = 0; k < held_; ++k) scale_padded(held_d_[k], units_.size(), factor);
  }

  // Applies what is held, and shows `peak` the stored weights.
  void finish(Peak<Real>& peak) {
    tokens_.finish(peak);
    for_panels([&](const Panel& panel) {
      apply_held(panel);
      peak.see(panel.w.data, rows_ * panel.w.stride);
    });
  }

  // `decay` is the scale less 1.
  void store_to(Real* weights, Real decay) {
    for_panels([&](const Panel& panel) {
      const Matrix<Real> target{weights + units_.first + panel.first, H_};
      for (Index j = 0; j < rows_; ++j) copy_out_decayed(panel.w[j], panel.width, decay, target[j]);
    });
    if (looks_up_) tokens_.store_to(weights + H_ * H_, decay);
  }

 private:
  static constexpr int lanes = kLanes<Real>;
  // The larger the weights, the more a saved pass is worth beside the cost of z Z^T.
  static constexpr Index kHoldFromBytes = 8 << 10, kHoldMoreFromBytes = 128 << 10, kMostHeld = 16;

  struct Panel {
    Matrix<Real> w;  // [rows_, width]
    Index first, width;
  };

  template <class Each>
  COLA_INLINE void for_panels(Each each) {
    for (Index p = 0; p < panel_count_; ++p) each(panels_[p]);
  }

  void apply_held(const Panel& panel) {
    if (!held_) return;
    product(transposed(held_z_), held_d_.from(0, panel.first), panel.w, rows_, panel.width, held_, Mode::add);
    if (spiking_) clear_diagonal(panel);
  }

  // A spiking unit has no synapse onto itself.
  void clear_diagonal(const Panel& panel) {
    for (Index i = 0; i < panel.width; ++i) panel.w[units_.first + panel.first + i][i] = 0;
  }

  Range units_;
  Index H_;
  bool looks_up_, spiking_;
  Index rows_;  // those that z covers; the others are in tokens_
  Tokens<Real> tokens_;
  Panel* panels_;
  Index panel_count_;
  Matrix<Real> z_, held_z_, spare_z_, held_d_, overlap_;
  Index held_ = 0, most_held_ = 0;
  Events<Real> events_;
  bool due_ = false, sparse_ = false;
};

}  // namespace cola::COLA_ISA
