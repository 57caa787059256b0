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

  // For up to `capacity` entries, in lines of this length.
  Siblings(Index capacity, Index length)
      : length_(length),
        keys_(1, capacity + 2 * kMargin, {}),
        amounts_(1, capacity + 2 * kMargin, {}),
        reach_(2, capacity + 1, {}),
        prefix_(1, std::min(length, capacity) + 1, {}) {}

  // The caller fills both, and may write a vector past their ends.
  Key* keys() const { return keys_[0] + kMargin; }
  Real* amounts() const { return amounts_[0] + kMargin; }

  // Writes the sums, and up to a vector more.
  void receive(Index count, Key radius, bool share, Real* sums) {
    count_ = count;
    Key* key = keys();
    for (Index k = 0; k < kMargin; ++k) {
      key[-k - 1] = key[-k] - radius - 1;
      key[count + k] = key[count + k - 1] + radius + 1;
      amounts()[-k - 1] = amounts()[count_ + k] = 0;
    }
    // Up to this length, 32-bit keys cannot wrap all the way round within kNear entries.
    if (length_ <= 1 << 23 && count_near(radius)) {
      add_near(share, sums);
    } else {
      find_windows(radius);
      add_far(share, sums);
    }
  }

 private:
  using Int = Vec<Bits<Real>>;
  static constexpr Index kStep = kLanes<Real>, kNear = 3 * kStep / 2, kMargin = 32;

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

  // Many siblings: entry e's window is [low[e], high[e]). One walk of two pointers finds both ends, without a branch.
  // Each of its steps waits for the last, so several walks take turns, each from one gap wider than the radius to
  // another.
  void find_windows(Key radius) {
    constexpr int kWalks = 4;
    const Key* key = keys();
    Bits<Real>*low = reach_[0], *high = reach_[1];
    Index bounds[kWalks + 1] = {}, behind[kWalks], ahead[kWalks], shortest = count_;
    for (int walk = 0; walk < kWalks; ++walk) {
      Index end = std::max(bounds[walk], count_ * (walk + 1) / kWalks);
      while (Key(key[end] - key[end - 1]) <= radius) ++end;
      behind[walk] = ahead[walk] = bounds[walk];
      bounds[walk + 1] = end;
      shortest = std::min(shortest, end - bounds[walk]);
    }
    const auto step = [&](auto walk) COLA_LAMBDA {
      Index &k = behind[walk()], &e = ahead[walk()];
      low[e] = k;
      high[k] = e;
      const bool too_far = Key(key[e] - key[k]) > radius;
      k += too_far;
      e += !too_far;
    };
    for (Index n = 0; n < 2 * shortest; ++n) unroll<kWalks>(step);
    unroll<kWalks>([&](auto walk) COLA_LAMBDA {
      while (behind[walk()] < bounds[walk() + 1]) step(walk);
    });
    for (Index first : bounds) low[first] = first;  // the walk before wrote there
  }

  // Differences of float64 prefix sums, which restart wherever a gap is wider than the radius.
  void add_far(bool share, Real* sums) {
    const Bits<Real>*low = reach_[0], *high = reach_[1];
    Real* amounts = this->amounts();
    double* prefix = prefix_[0];
    const Index count = count_;
    for (Index e = 0; share && e < count; ++e) amounts[e] /= Real(std::max<Bits<Real>>(high[e] - low[e] - 1, 1));
    prefix[0] = 0;
    for (Index first = 0, end = 0; first < count; first = end) {
      double total = 0;
      do {
        total += amounts[end++];
        prefix[end - first] = total;
      } while (low[end] < end);
      for (Index e = first; e < end; ++e) {
        const double after = prefix[high[e] - first] - prefix[e + 1 - first];
        sums[e] = Real(after + (prefix[e - first] - prefix[low[e] - first]));
      }
    }
  }

  Index length_, count_ = 0;
  Rows<Key> keys_;
  Rows<Real> amounts_;
  // With few siblings, the first row has those before an entry, times 256, plus those after it. With many, the two rows
  // are `low` and `high`.
  Rows<Bits<Real>> reach_;
  Rows<double> prefix_;
};

}  // namespace cola::COLA_ISA::slp
