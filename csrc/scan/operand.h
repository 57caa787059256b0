// Some units' part of a weight, held as the right operand of many products.
#pragma once

#include "online/events.h"
#include "scan/panels.h"

namespace cola::COLA_ISA::scan {

template <class Real>
class Operand {
  static constexpr int lanes = kLanes<Real>;

 public:
  Operand() = default;

  // Panels that their owner keeps up to date.
  explicit Operand(const Panels<Real>& panels) : panels_(panels) {}

  // The rows `gates` of a weight [G U, size] in torch's layout. Forward it takes `size` inputs to the gates, and
  // backward it takes their gradients back. `uses` counts the rows that all products will have.
  Operand(Workspace& space, Matrix<Real> weight, const Columns<Real>& gates, bool forward, Index uses)
      : weight_(weight), gates_(gates), forward_(forward), ready_(false) {
    const Index size = weight.stride;
    // With few rows, a copy in panels would cost more than it saves.
    if (forward ? uses <= std::max<Index>(8, size / 16) : uses <= 8 && size >= lanes) {
      if (size % lanes) tails_ = space.matrix<Real>(forward ? gates.width() + uses : 1, forward ? lanes : size);
    } else {
      panels_ = forward ? Panels<Real>(space, size, gates.width()) : Panels<Real>(space, gates.used(), size);
    }
  }

  // c (+)= a times the operand. The rows of c are padded as in Workspace::matrix, and the padding may get anything.
  void multiply(Matrix<Real> a, Matrix<Real> c, Index rows, Mode mode) {
    if (!ready_) prepare();
    if (!panels_.data) return forward_ ? dot_in_place(a, c, rows, mode) : multiply_in_place(a, c, rows, mode);
    // Where the panels outgrow the cache, the last ones used are those that are still in it.
    backwards_ = !backwards_;
    panels_.multiply(a, c, rows, mode, backwards_);
  }

  // c = a times the operand, skipping zeros where they are most of `a`. Its rows are padded with zeros.
  void multiply_sparse(Events<Real>& events, Matrix<Real> a, Matrix<Real> c, Index rows) {
    if (!panels_.data || !events.find(a, rows, panels_.depth())) return multiply(a, c, rows, Mode::assign);
    if (!ready_) prepare();
    panels_.for_panels(
        [&](Index first, Matrix<Real> panel) { events.gather(panel, c.from(0, first), panel.stride, 1); });
  }

  // c = the rows that `tokens` pick.
  void pick(const Index* tokens, Matrix<Real> c, Index rows) const {
    panels_.for_panels([&](Index first, Matrix<Real> panel) {
      for (Index b = 0; b < rows; ++b) copy_in(panel[tokens[b]], panel.stride, c[b] + first);
    });
  }

 private:
  // On first use, so that it happens in the cache of the thread that needs it, and only if that thread does.
  __attribute__((noinline)) void prepare() {
    ready_ = true;
    const Index size = weight_.stride, units = gates_.units.size();
    if (panels_.data && forward_) return panels_.read_flipped(weight_, gates_);
    for (Index gate = 0; gate < gates_.runs; ++gate) {
      const Matrix<Real> given = weight_.from(gates_.first(gate));
      const Index first = gate * gates_.pitch();
      if (panels_.data) {
        panels_.rows({first, first + units}).read(given, Columns<Real>::all(size));
        panels_.rows({first + units, std::min(first + gates_.pitch(), gates_.used())}).clear();
      } else if (tails_.data && forward_) {
        copy_tails(given, units, tails_.from(first));
      } else if (tails_.data) {
        copy_in(given[units - 1], size, tails_[0]);
      }
    }
  }

  // What is left of each row after its last whole vector.
  void copy_tails(Matrix<Real> from, Index rows, Matrix<Real> to) const {
    const Index size = weight_.stride, rest = size % lanes;
    for (Index i = 0; i < rows; ++i) store(to[i], load_first(from[i] + size - rest, rest));
  }

  __attribute__((noinline)) void dot_in_place(Matrix<Real> a, Matrix<Real> c, Index rows, Mode mode) const {
    const Index whole = weight_.stride / lanes * lanes, units = gates_.units.size();
    if (tails_.data) copy_tails(a, rows, tails_.from(gates_.width()));
    for (Index gate = 0; gate < gates_.runs; ++gate) {
      const Index first = gate * gates_.pitch();
      if (whole) dot_products(a, weight_.from(gates_.first(gate)), c.from(0, first), rows, units, whole, mode);
      if (!tails_.data) continue;
      const Mode then = whole ? Mode::add : mode;
      dot_products(tails_.from(gates_.width()), tails_.from(first), c.from(0, first), rows, units, lanes, then);
    }
  }

  // A row's last vector reaches into the next row, so the very last row is read from a copy.
  __attribute__((noinline)) void multiply_in_place(Matrix<Real> a, Matrix<Real> c, Index rows, Mode mode) const {
    for (Index gate = 0; gate < gates_.runs; ++gate) {
      const Index depth = gates_.units.size() - (tails_.data && gate + 1 == gates_.runs);
      product(plain(a.from(0, gate * gates_.pitch())), weight_.from(gates_.first(gate)), c, rows, weight_.stride, depth,
              gate ? Mode::add : mode);
    }
    if (tails_.data) product(plain(a.from(0, gates_.used() - 1)), tails_, c, rows, weight_.stride, 1, Mode::add);
  }

  Panels<Real> panels_;
  Matrix<Real> weight_, tails_;
  Columns<Real> gates_{};
  bool forward_ = true, ready_ = true, backwards_ = false;
};

}  // namespace cola::COLA_ISA::scan
