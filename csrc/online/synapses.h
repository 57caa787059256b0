// One thread's columns of some rows of a layer's weight: their product with z, and their update.
//
// Two things save passes over the weights:
// - An update waits until the next product, which then finds each panel in the cache.
// - With few rows, updates are held back for several steps and applied as one. That is exact, since
//   z (W + Z^T D) = z W + (z Z^T) D for the held rows Z and D.
#pragma once

#include "common/product.h"
#include "online/events.h"
#include "online/working_copy.h"

namespace cola::COLA_ISA {

// A thread's units are cut into panels as wide as a register tile. With several gates, a panel is one vector of units.
template <class Real>
struct Panels {
  Index units, gates;
  Index count = ceil_div(ceil_div(units, kLanes<Real>), gates == 1 ? kTileVectors : 1);

  Range operator[](Index p) const { return units_of(units, p, count, kLanes<Real>); }
};

struct SynapseUse {
  bool trained;
  bool passes_down;  // pass_down will be called, which needs every update applied
  bool sparse;       // z is often mostly zeros
  Index diagonal;    // the row of the first unit's synapse onto itself, which stays 0; or -1
};

template <class Real>
class Synapses {
  static constexpr int lanes = kLanes<Real>;

 public:
  Synapses() = default;
  Synapses(Workspace& space, const WeightColumns<Real>& columns, const Batch& batch, SynapseUse use)
      : use_(use), rows_(columns.rows), columns_(columns.planes * columns.pitch()) {
    const Index bytes = rows_ * columns.planes * columns.width * sizeof(Real);
    if (use.trained && use.diagonal < 0 && !use.passes_down && bytes > kHoldFromBytes) {
      most_held_ = bytes > kHoldMoreFromBytes ? kMostHeld : 8;
    }
    // Copying pays through the products that follow, so a short call works on the weights where they are.
    const bool one_small_step = batch.T == 1 && batch.B <= kMostRowsInPlace && !use.passes_down && columns.planes == 1;
    const bool brief = use.trained ? one_small_step : batch.T * batch.B < 16;
    if (use.trained && brief) use_.sparse = false;
    const Panels<Real> cut{columns.width, columns.planes};
    in_place_ = columns;
    in_place_.width = 0;
    panel_count_ = cut.count;
    panels_ = space.take<Panel>(cut.count);
    for (Index p = 0; p < cut.count; ++p) {
      Panel& panel = panels_[p];
      panel.units = cut[p];
      WeightColumns<Real> part = columns.from(panel.units.first);
      part.width = panel.units.size();
      panel.first = panel.units.first * part.planes;
      panel.width = part.planes * part.pitch();
      panel.in_place = brief && panel.width == part.width;
      if (panel.in_place) in_place_.width += panel.width;
      const auto memory = [&](bool needed) {
        return Matrix<Real>{needed ? space.take<Real>(rows_ * panel.width) : nullptr, panel.width};
      };
      panel.copy = {part, memory(use.trained || !panel.in_place), memory(part.lead)};
    }
    const Index capacity = std::max(batch.B, most_held_);
    for (Matrix<Real>* z : {&held_z_, &spare_z_}) *z = space.matrix<Real>(capacity, rows_ + lanes);
    if (batch.targets) held_d_ = space.matrix<Real>(capacity, columns_);
    if (most_held_) overlap_ = space.matrix<Real>(kMostHeld, kMostHeld);
    if (use_.sparse) events_ = Events<Real>(space, batch.B, rows_);
  }

  explicit operator bool() const { return panels_; }
  Index rows() const { return rows_; }
  Index panel_count() const { return panel_count_; }
  Range panel_units(Index p) const { return panels_[p].units; }

  void copy_in() {
    for_panels([](Panel& panel) {
      if (!panel.in_place) panel.copy.copy_in();
    });
  }

  // Where the caller puts z for the next product, padded with zeros.
  Matrix<Real> next_z(Index live) {
    due_ = 2 * live > most_held_ || held_ + live > most_held_;
    z_ = due_ ? spare_z_ : held_z_.from(held_);
    return z_;
  }

  Matrix<Real> z() const { return z_; }

  // A product is start_product, then multiply for each panel, then finish_product.
  void start_product(Index live) {
    sparse_ = use_.sparse && events_.find(z_, live, rows_);
    if (held_ && !due_) dot_products(z_, held_z_, overlap_, live, held_, rows_, Mode::assign);
  }

  // x = scale z W, for panel p.
  void multiply(Index p, Index live, Real scale, Matrix<Real> x) {
    const Panel& panel = panels_[p];
    if (due_) apply_held(panel);
    const Matrix<Real> w = weights(panel), lead = panel.in_place ? panel.copy.stored_lead() : Matrix<Real>{};
    if (sparse_) {
      events_.gather(w, x, panel.width, scale);
    } else {
      product(plain(z_), w, x, live, panel.width, rows_, Mode::assign, scale);
      if (lead.data) product(plain(z_), lead, x, live, panel.width, rows_, Mode::add, scale);
    }
    if (held_ && !due_) {
      product(plain(overlap_), held_d_.from(0, panel.first), x, live, panel.width, held_, Mode::add, scale);
    }
  }

  void finish_product() {
    if (!due_) return;
    std::swap(held_z_, spare_z_);
    held_ = 0;
  }

  // This thread's term of d W^T for `count` rows of W from `first_row`, without the scale.
  void pass_down(Matrix<Real> d, Index live, Index first_row, Index count, Matrix<Real> g) {
    for_panels([&](const Panel& panel) {
      const Mode mode = panel.first ? Mode::add : Mode::assign;
      dot_products(d.from(0, panel.first), weights(panel).from(first_row), g, live, count, panel.width, mode);
    });
  }

  // The caller fills next_change with D, [live, columns], and then calls update for W += z^T D.
  Matrix<Real> next_change() const { return held_d_.from(held_); }

  void update(Index live) {
    if (!sparse_) {
      held_ += live;
      return;
    }
    for_panels([&](const Panel& panel) {
      events_.scatter(panel.copy.w, next_change().from(0, panel.first), panel.width);
      clear_diagonal(panel, panel.copy.w);
    });
  }

  void rescale(Real factor) {
    stop_working_in_place();
    for_panels([&](Panel& panel) { panel.copy.rescale(factor); });
    for (Index k = 0; k < held_; ++k) scale_padded(held_d_[k], columns_, factor);
  }

  void snapshot(Real scale, Real share) {
    for_copies_up_to_date([&](Panel& panel) { panel.copy.snapshot(scale, share); });
    share_in_place_ = share;
  }

  void show(Peak<Real>& peak) {
    for_copies_up_to_date([&](Panel& panel) { panel.copy.show(peak); });
  }

  // After `show`.
  void copy_out(Real decay) {
    if (in_place_.width) update_in_place(in_place_, held_z_, held_d_, held_in_place_, decay, share_in_place_);
    for_panels([&](const Panel& panel) {
      if (!panel.in_place) return panel.copy.copy_out(decay);
      if (!held_in_place_) return;
      clear_diagonal(panel, panel.copy.stored());
      clear_diagonal(panel, panel.copy.stored_lead());
    });
  }

 private:
  // The larger the weights, the more a saved pass is worth beside the cost of z Z^T.
  static constexpr Index kHoldFromBytes = 8 << 10, kHoldMoreFromBytes = 128 << 10, kMostHeld = 16;
  static constexpr Index kMostRowsInPlace = 4;

  struct Panel {
    WorkingCopy<Real> copy;
    Range units;
    Index first, width;  // its columns among the thread's, with their padding
    bool in_place;
  };

  template <class Each>
  COLA_INLINE void for_panels(Each each) {
    for (Index p = 0; p < panel_count_; ++p) each(panels_[p]);
  }

  static Matrix<Real> weights(const Panel& panel) { return panel.in_place ? panel.copy.stored() : panel.copy.w; }

  void stop_working_in_place() {
    in_place_.width = 0;
    for_panels([](Panel& panel) {
      if (std::exchange(panel.in_place, false)) panel.copy.copy_in();
    });
  }

  bool held_change_is_small() const {
    Peak<Real> factors;
    for (Index k = 0; k < held_; ++k) {
      factors.see(held_z_[k], rows_);
      factors.see(held_d_[k], columns_);
    }
    return factors.within(100);
  }

  // Applies what is held, and calls each(panel), for the panels that are copies. A small change to those that are used
  // in place waits for copy_out, since it cannot take them far. For a larger one they become copies too.
  template <class Each>
  void for_copies_up_to_date(Each each) {
    if (in_place_.width && !held_change_is_small()) stop_working_in_place();
    for_panels([&](Panel& panel) {
      if (panel.in_place) return;
      apply_held(panel);
      each(panel);
    });
    held_in_place_ += std::exchange(held_, 0);
  }

  void apply_held(const Panel& panel) {
    if (!held_) return;
    product(transposed(held_z_), held_d_.from(0, panel.first), panel.copy.w, rows_, panel.width, held_, Mode::add);
    clear_diagonal(panel, panel.copy.w);
  }

  void clear_diagonal(const Panel& panel, Matrix<Real> weights) {
    if (use_.diagonal < 0 || !weights.data) return;
    const Matrix<Real> w = weights.from(use_.diagonal + panel.units.first);
    for (Index i = 0; i < panel.units.size(); ++i) w[i][i] = 0;
  }

  SynapseUse use_{};
  Index rows_ = 0, columns_ = 0, panel_count_ = 0;
  Panel* panels_ = nullptr;
  Matrix<Real> z_, held_z_, spare_z_, held_d_, overlap_;
  Index held_ = 0, most_held_ = 0;
  WeightColumns<Real> in_place_{};  // those of the first panels, which are not copied
  Index held_in_place_ = 0;
  Real share_in_place_ = 0;
  Events<Real> events_;
  bool due_ = false, sparse_ = false;
};

}  // namespace cola::COLA_ISA
