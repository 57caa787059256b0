// One thread's columns of the rows that tokens look up, and of the bias that goes with them.
//
// A vocabulary is often far larger than a call. So learning copies a row only when its token first comes up. The other
// rows only decay and are averaged, which three numbers keep track of until the call's end.
#pragma once

#include "online/feed.h"
#include "online/working_copy.h"

namespace cola::COLA_ISA {

template <class Real>
class Tokens {
  static constexpr int lanes = kLanes<Real>;

 public:
  Tokens() = default;
  // `table` has a row for each token, and the bias last. `first_unit` is where its columns begin.
  Tokens(Workspace& space, const WeightColumns<Real>& table, Index first_unit, const Batch& batch, bool trained)
      : table_(table), first_unit_(first_unit), bias_(table.rows - 1) {
    if (!trained) return;
    const Index most = std::min(bias_, std::min(batch.T, bias_) * batch.B) + 1, width = table.planes * table.pitch();
    copies_ = space.matrix<Real>(most, width);
    if (table.lead) averages_ = space.matrix<Real>(most, width);
    slots_ = space.take<std::int32_t>(table.rows);
    tokens_ = space.take<Index>(most);
  }

  void start() {
    if (slots_) std::fill_n(slots_, table_.rows, kNotCopied);
  }

  // x += scale (each row's token's weights + the bias), for one panel of units.
  void forward(const Feed<Real>& feed, Matrix<Real> x, Range units, Real scale) {
    const Index pitch = slots_ ? table_.pitch() : table_.plane_stride;
    const Real* bias = row(bias_) + units.first;
    for (Index b = 0; b < feed.live; ++b) {
      const Real* looked_up = row(feed.token[b]) + units.first;
      for (Index gate = 0; gate < table_.planes; ++gate) {
        Real* sum = x[b] + gate * lanes;
        sweep<Real>(units.size(), [&](Index i, auto access) COLA_LAMBDA {
          const Vec<Real> with_token = load(sum + i) + scale * access.get(looked_up + gate * pitch + i);
          store(sum + i, with_token + scale * access.get(bias + gate * pitch + i));
        });
      }
    }
  }

  // Adds each row of d, whose gates lie side by side, to its token's weights, and bias_input times it to the bias.
  void update(const Feed<Real>& feed, Matrix<Real> d, const Real* bias_input) {
    const Index gates = table_.planes, pitch = table_.pitch();
    Real* bias = row(bias_);
    for (Index gate = 0; gate < gates; ++gate) {
      for (Index b = 0; b < feed.live; ++b) {
        Real* to = row(feed.token[b]) + gate * pitch;
        for (Index i = 0; i < pitch; i += lanes) store(to + i, load(to + i) + load(d[b] + i * gates + gate * lanes));
      }
      for (Index i = 0; i < pitch; i += lanes) {
        Vec<Real> sum{};
        for (Index b = 0; b < feed.live; ++b) sum += bias_input[b] * load(d[b] + i * gates + gate * lanes);
        store(bias + gate * pitch + i, load(bias + gate * pitch + i) + sum);
      }
    }
  }

  void rescale(Real factor) {
    rescaled_ *= factor;
    for (Index slot = 0; slot < used_; ++slot) copy(slot).rescale(factor);
  }

  void snapshot(double scale, double share) {
    for (Index slot = 0; slot < used_; ++slot) copy(slot).snapshot(scale, share);
    has_average_ = true;
    average_decay_ += share * (rescaled_ * scale - 1 - average_decay_);
    lead_share_ += share * (rescaled_ * scale - lead_share_);
  }

  void show(Peak<Real>& peak) const {
    for (Index slot = 0; slot < used_; ++slot) copy(slot).show(peak);
  }

  // All threads have copied the same tokens. They share the others out as whole rows, which share no cache lines.
  void copy_out(Real decay) const {
    for (Index slot = 0; slot < used_; ++slot) copy(slot).copy_out(decay);
    const Index U = table_.plane_stride, rows = table_.rows;
    for (Index token = rows * first_unit_ / U; token < rows * (first_unit_ + table_.width) / U; ++token) {
      if (slots_[token] == kNotCopied) age_row(token, rescaled_ * (1.0 + decay) - 1);
    }
  }

 private:
  static constexpr std::int32_t kNotCopied = -1;

  WorkingCopy<Real> copy(Index slot) const {
    WeightColumns<Real> columns = table_.from(tokens_[slot] * table_.row_stride);
    columns.rows = 1;
    return {columns, copies_.from(slot), table_.lead ? averages_.from(slot) : averages_, has_average_};
  }

  COLA_INLINE Real* row(Index token) {
    if (!slots_) return table_.weight + token * table_.row_stride;
    if (slots_[token] == kNotCopied) copy_in(token);
    return copies_[slots_[token]];
  }

  void copy_in(Index token) {
    const Index slot = slots_[token] = used_++;
    tokens_[slot] = token;
    copy(slot).copy_in();
    copy(slot).rescale(rescaled_);
    for (Index gate = 0; has_average_ && gate < table_.planes; ++gate) {
      const WeightColumns<Real> from = table_.from(token * table_.row_stride + gate * table_.plane_stride);
      sweep<Real>(from.width, [&](Index i, auto access) COLA_LAMBDA {
        const Vec<Real> weight = access.get(from.weight + i);
        store(averages_[slot] + gate * from.pitch() + i, weight + average_change(weight, access.get(from.lead + i)));
      });
    }
  }

  // How far the snapshots so far have moved the average of a row that was not copied.
  COLA_INLINE Vec<Real> average_change(Vec<Real> weight, Vec<Real> lead) const {
    return Real(average_decay_) * weight + Real(lead_share_) * lead;
  }

  // Brings a whole row that was never copied up to date.
  void age_row(Index token, Real decay) const {
    const WeightColumns<Real> row = table_.from(token * table_.row_stride - first_unit_);
    if (!row.lead) return copy_out_decayed(row.weight, row.row_stride, decay, row.weight);
    const Tokens self = *this;  // a local copy, which the stores cannot alias
    sweep<Real>(row.row_stride, [&](Index i, auto access) COLA_LAMBDA {
      const Vec<Real> weight = access.get(row.weight + i), lead = access.get(row.lead + i);
      const Vec<Real> change = self.average_change(weight, lead);
      access.put(row.lead + i, lead + decay * (weight + lead) - change);
      if (self.has_average_) access.put(row.weight + i, weight + change);
    });
  }

  WeightColumns<Real> table_{};
  Index first_unit_ = 0, bias_ = 0, used_ = 0;
  Matrix<Real> copies_, averages_;
  std::int32_t* slots_ = nullptr;  // null unless the layer is trained; the table is then read where it is
  Index* tokens_ = nullptr;        // of each slot
  bool has_average_ = false;
  double rescaled_ = 1, average_decay_ = 0, lead_share_ = 0;
};

}  // namespace cola::COLA_ISA
