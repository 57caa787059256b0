// What each stored entry of a sparse matrix receives from its siblings on one side, in O(entries).
//
// The entries come line after line, each with a key: its place in the line plus an offset that puts lines more than
// `radius` apart. Siblings are then the entries whose keys differ by at most `radius`, and no loop needs to know
// where a line ends. Keys wrap around; only differences between near neighbours are used.
#pragma once

#include "slp/basics.h"

namespace cola::COLA_ISA::slp {

template <class Real>
class Siblings {
 public:
  using Key = std::make_unsigned_t<Bits<Real>>;

  explicit Siblings(Index count)
      : count_(count), keys_(1, count + 2 * kMargin, {}), amounts_(1, count + 2 * kMargin, {}), reach_(1, count, {}) {}

  // The caller fills both, and may write a vector past their ends.
  Key* keys() const { return keys_[0] + kMargin; }
  Real* amounts() const { return amounts_[0] + kMargin; }

  // Writes the sums, and up to a vector more. `length` is that of a line.
  void receive(Index length, Key radius, bool share, Real* sums) {
    Key* key = keys();
    for (Index k = 0; k < kMargin; ++k) {
      key[-k - 1] = key[-k] - radius - 1, key[count_ + k] = key[count_ + k - 1] + radius + 1;
      amounts()[-k - 1] = amounts()[count_ + k] = 0;
    }
    // Up to this length, 32-bit keys cannot wrap all the way round within kNear entries.
    if (length <= 1 << 23 && count_near(radius)) {
      add_near(share, sums);
    } else {
      add_far(std::min(length, count_), radius, share, sums);
    }
  }

 private:
  using Int = Vec<Bits<Real>>;
  static constexpr Index kStep = kLanes<Real>, kNear = 6 * kStep, kMargin = 128;

  // Few siblings: a vector of entries looks 1, 2, ... places either way. False if some entry has more than kNear.
  bool count_near(Key radius) {
    const Key* keys = this->keys();
    Bits<Real>* reach = reach_[0];
    for (Index e = 0, count = count_; e < count; e += kStep) {
      const Vec<Key> low = load(keys + e) - radius, own = load(keys + e);
      Int before{}, after{};
      for (Bits<Real> d = 2;; d += 2) {
        for (Index near = d - 1; near <= d; ++near) {
          before = load(keys + e - near) - low <= radius ? before + 1 : before;
          after = load(keys + e + near) - own <= radius ? after + 1 : after;
        }
        if (!any_lane(vmax(before, after) == d)) break;
        if (d >= kNear) return false;
      }
      store(reach + e, before << 8 | after);
    }
    return true;
  }

  void add_near(bool share, Real* sums) {
    Real* amounts = this->amounts();
    const Bits<Real>* reach = reach_[0];
    const Index count = count_;
    for (Index e = 0; share && e < count; e += kStep) {
      const Int siblings = vmax((load(reach + e) >> 8) + (load(reach + e) & 255), Int{} + 1);
      store(amounts + e, load(amounts + e) / __builtin_convertvector(siblings, Vec<Real>));
    }
    for (Index e = 0; e < count; e += kStep) {
      const Int before = load(reach + e) >> 8, after = load(reach + e) & 255, furthest = vmax(before, after);
      Vec<Real> left{}, right{};
      Int passed{};
      for (Index d = 2;; d += 2) {
        for (Index near = d - 1; near <= d; ++near, passed += 1) {
          const Vec<Real> from_left = load(amounts + e - near), from_right = load(amounts + e + near);
          left = before > passed ? left + from_left : left;
          right = after > passed ? right + from_right : right;
        }
        if (!any_lane(furthest > passed)) break;
      }
      store(sums + e, left + right);
    }
  }

  // Many siblings: two pointers over float64 prefix sums, which restart wherever a gap is wider than the radius.
  void add_far(Index longest, Key radius, bool share, Real* sums) {
    std::vector<double> prefix(longest + 1);
    std::vector<std::pair<std::int32_t, std::int32_t>> windows(longest);
    for (Index first = 0, size; first < count_; first += size) {
      const Key* key = keys() + first;
      const Real* amount = amounts() + first;
      for (Index low = 0, high = size = 0; size == 0 || size < high; ++size) {
        while (Key(key[size] - key[low]) > radius) ++low;
        while (Key(key[high] - key[size]) <= radius) ++high;
        windows[size] = {std::int32_t(low), std::int32_t(high)};
        prefix[size + 1] = prefix[size] + double(amount[size]) / double(share ? std::max<Index>(high - low - 1, 1) : 1);
      }
      for (Index e = 0; e < size; ++e) {
        sums[first + e] = Real((prefix[windows[e].second] - prefix[e + 1]) + (prefix[e] - prefix[windows[e].first]));
      }
    }
  }

  Index count_;
  Rows<Key> keys_;
  Rows<Real> amounts_;
  Rows<Bits<Real>> reach_;  // siblings before an entry, times 256, plus those after it
};

}  // namespace cola::COLA_ISA::slp
