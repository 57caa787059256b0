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
    if (use.trained && !use.sparse && !use.passes_down && bytes > kHoldFromBytes) {
      most_held_ = bytes > kHoldMoreFromBytes ? kMostHeld : 8;
    }
    // Copying pays through the products that follow; a short call reads fixed weights where they are.
    const bool brief = !use.trained && batch.T * batch.B < 16;
    const Panels<Real> cut{columns.width, columns.planes};
    panel_count_ = cut.count;
    panels_ = space.take<Panel>(cut.count);
    for (Index p = 0; p < cut.count; ++p) {
      WeightColumns<Real> part = columns.from(cut[p].first);
      part.width = cut[p].size();
      const Index width = part.planes * part.pitch();
      const auto memory = [&](bool needed) {
        return Matrix<Real>{needed ? space.take<Real>(rows_ * width) : nullptr, width};
      };
      const bool in_place = brief && width == part.width;
      const Matrix<Real> w = in_place ? Matrix<Real>{part.weight, part.row_stride} : memory(true);
      panels_[p] = {{part, w, memory(part.lead)}, cut[p], cut[p].first * part.planes, width, in_place};
    }
    const Index capacity = std::max(batch.B, most_held_);
    for (Matrix<Real>* z : {&held_z_, &spare_z_}) *z = space.matrix<Real>(capacity, rows_ + lanes);
    if (batch.targets) held_d_ = space.matrix<Real>(capacity, columns_);
    if (most_held_) overlap_ = space.matrix<Real>(kMostHeld, kMostHeld);
    if (use.sparse) events_ = Events<Real>(space, batch.B, rows_);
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
    if (sparse_) {
      events_.gather(panel.copy.w, x, panel.width, scale);
    } else {
      product(plain(z_), panel.copy.w, x, live, panel.width, rows_, Mode::assign, scale);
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
      dot_products(d.from(0, panel.first), panel.copy.w.from(first_row), g, live, count, panel.width, mode);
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
      clear_diagonal(panel);
    });
  }

  void rescale(Real factor) {
    for_panels([&](Panel& panel) { panel.copy.rescale(factor); });
    for (Index k = 0; k < held_; ++k) scale_padded(held_d_[k], columns_, factor);
  }

  void snapshot(Real scale, Real share) {
    with_updates_applied([&](Panel& panel) { panel.copy.snapshot(scale, share); });
  }

  void show(Peak<Real>& peak) {
    with_updates_applied([&](Panel& panel) { panel.copy.show(peak); });
  }

  // After `show`.
  void copy_out(Real decay) {
    for_panels([&](const Panel& panel) { panel.copy.copy_out(decay); });
  }

 private:
  // The larger the weights, the more a saved pass is worth beside the cost of z Z^T.
  static constexpr Index kHoldFromBytes = 8 << 10, kHoldMoreFromBytes = 128 << 10, kMostHeld = 16;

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

  template <class Each>
  void with_updates_applied(Each each) {
    for_panels([&](Panel& panel) {
      apply_held(panel);
      each(panel);
    });
    held_ = 0;
  }

  void apply_held(const Panel& panel) {
    if (!held_) return;
    product(transposed(held_z_), held_d_.from(0, panel.first), panel.copy.w, rows_, panel.width, held_, Mode::add);
    clear_diagonal(panel);
  }

  void clear_diagonal(const Panel& panel) {
    if (use_.diagonal < 0) return;
    const Matrix<Real> w = panel.copy.w.from(use_.diagonal + panel.units.first);
    for (Index i = 0; i < panel.units.size(); ++i) w[i][i] = 0;
  }

  SynapseUse use_{};
  Index rows_ = 0, columns_ = 0, panel_count_ = 0;
  Panel* panels_ = nullptr;
  Matrix<Real> z_, held_z_, spare_z_, held_d_, overlap_;
  Index held_ = 0, most_held_ = 0;
  Events<Real> events_;
  bool due_ = false, sparse_ = false;
};

}  // namespace cola::COLA_ISA
