// Turns one slice's d, the gradient by the summed inputs, into those by the weights and by the inputs. It collects
// the rows of several steps into a block that stays in the cache, so that the products are large.
#pragma once

#include <numeric>

#include "scan/operand.h"
#include "scan/slice.h"

namespace cola::COLA_ISA::scan {

constexpr Index kBlockRows = 128;

// One slice's gradients by its parameters. They have no data where they are not wanted.
template <class Real>
struct ParameterGradients {
  Panels<Real> weight;     // [W_hh W_xh b] transposed
  Matrix<Real> constants;  // padded, with rows one pitch apart
};

// Where the gradient by the inputs goes.
template <class Real>
struct InputGradient {
  Matrix<Real> to;  // packed; no data if it is not wanted
  bool adds;
  Operand<Real> w_xh;
  Partials<Real> partials;  // [block, D]
};

// Padded rows of the two gradients by the sums, of h_prev and of [u 1].
template <class Real>
struct Block {
  Matrix<Real> d, d_recurrent, z_h, z_u;
};

template <class Real>
class Gradients {
 public:
  const ParameterGradients<Real> sums;
  const int peer;  // this part's place among those that share its rows

  static Index capacity(Index most_rows) { return std::min(most_rows, kBlockRows); }

  // With `keeps_z`, the block is complete even though there is no sum to add it to.
  Gradients(Workspace& space, const Slice<Real>& slice, const ParameterGradients<Real>& sums,
            const InputGradient<Real>& inputs, int peer, bool keeps_z = false)
      : sums(sums), peer(peer), slice_(slice), inputs_(inputs), capacity_(capacity(slice.most_rows)) {
    block_.d = space.matrix<Real>(capacity_, slice.gates.width());
    block_.d_recurrent = slice.cell.separate_sums ? space.matrix<Real>(capacity_, slice.gates.width()) : block_.d;
    for (Index** list : {&packed_, &pending_packed_}) *list = space.take<Index>(capacity_);
    if (!sums.weight.data && !keeps_z) return;
    block_.z_h = space.matrix<Real>(capacity_, slice.recurrent_rows());
    block_.z_u = space.matrix<Real>(capacity_, slice.tokens ? 0 : slice.D + 1);
    if (slice.cell.sparse) events_ = Events<Real>(space, capacity_, slice.U);
    if (slice.sparse_inputs) input_events_ = Events<Real>(space, capacity_, slice.D + 1);
  }

  // Whether the parts must meet between flush and collect.
  bool meets() const { return slice_.shares_rows && inputs_.to.data; }
  const Block<Real>& block() const { return block_; }
  bool pending() const { return pending_ > 0; }
  bool fits(const Piece& piece) const { return held_ + piece.rows.size() <= capacity_; }

  void start() {
    mode_ = Mode::assign;
    if (sums.constants.data) clear_rows(sums.constants, slice_.constant_count(), slice_.pitch);
  }

  // Makes room for a piece that fits, and points the flow there.
  COLA_INLINE void enter(const Piece& piece, Flow<Real>& flow) {
    flow.d = block_.d.from(held_);
    flow.d_recurrent = block_.d_recurrent.from(held_);
    flow.constants = {sums.constants.data, 0};
    if (block_.z_u.data) slice_.gather_z(piece, block_.z_h.from(held_), block_.z_u.from(held_));
    if (slice_.tokens || inputs_.to.data) {
      std::iota(packed_ + held_, packed_ + held_ + piece.rows.size(), slice_.steps.start(piece.k) + piece.rows.first);
    }
    held_ += piece.rows.size();
  }

  // The products over the block, which is then empty.
  __attribute__((noinline)) void flush() {
    if (sums.weight.data) add_to_weights();
    if (inputs_.to.data && held_) {
      inputs_.w_xh.multiply(block_.d, inputs_.partials.of(peer, ++round_), held_, Mode::assign);
      std::swap(packed_, pending_packed_);
      pending_ = held_;
    }
    held_ = 0;
    mode_ = Mode::add;
    if (!meets()) collect();
  }

  // Finishes this part's share of the last block's input gradient.
  __attribute__((noinline)) void collect() {
    if (!pending_) return;
    const Range own = share_of(std::exchange(pending_, 0), peer, inputs_.partials.parts());
    for (Index first = own.first, end = first; first < own.end; first = end) {
      while (end < own.end && pending_packed_[end] - pending_packed_[first] == end - first) ++end;
      const Matrix<Real> to = inputs_.to.from(pending_packed_[first]);
      inputs_.partials.sum(round_, {first, end}, {0, slice_.D}, inputs_.adds ? to : Matrix<Real>{}, to);
    }
  }

 private:
  void add_to_weights() {
    const Index split = slice_.recurrent_rows(), Z = slice_.Z();
    if (split)
      add_product(sums.weight.rows({0, split}), block_.z_h, block_.d_recurrent,
                  slice_.cell.sparse ? &events_ : nullptr);
    if (!slice_.tokens) {
      return add_product(sums.weight.rows({split, Z}), block_.z_u, block_.d,
                         slice_.sparse_inputs ? &input_events_ : nullptr);
    }
    const Real one = 1;
    sums.weight.rows({Z - 1, Z}).accumulate({&one, 0, 0}, block_.d, held_, mode_);
    const Panels<Real> picked = sums.weight.rows({split, Z - 1});
    if (mode_ == Mode::assign) picked.clear();
    picked.for_panels([&](Index first, Matrix<Real> panel) {
      for (Index n = 0; n < held_; ++n) {
        Real* row = panel[slice_.token[packed_[n]]];
        for (Index i = 0; i < panel.stride; i += kLanes<Real>)
          store(row + i, load(row + i) + load(block_.d[n] + first + i));
      }
    });
  }

  __attribute__((noinline)) void add_product(const Panels<Real>& sum, Matrix<Real> z, Matrix<Real> d,
                                             Events<Real>* events) {
    if (!events || !events->find(z, held_, sum.depth())) return sum.accumulate(transposed(z), d, held_, mode_);
    if (mode_ == Mode::assign) sum.clear();
    sum.for_panels([&](Index first, Matrix<Real> panel) { events->scatter(panel, d.from(0, first), panel.stride); });
  }

  const Slice<Real>& slice_;
  InputGradient<Real> inputs_;
  const Index capacity_;
  Block<Real> block_;
  Events<Real> events_, input_events_;
  Index *packed_, *pending_packed_;  // where the rows of this block and of the last lie in the sequence
  Index held_ = 0, pending_ = 0, round_ = 0;
  Mode mode_ = Mode::assign;
};

}  // namespace cola::COLA_ISA::scan
