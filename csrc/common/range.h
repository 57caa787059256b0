// Ranges of rows, units or columns, and how they are shared out.
#pragma once

#include <algorithm>

#include "common/array.h"

namespace cola {

constexpr Index ceil_div(Index n, Index unit) { return (n + unit - 1) / unit; }
constexpr Index round_up(Index n, Index unit) { return ceil_div(n, unit) * unit; }

// The indices [first, end).
struct Range {
  Index first = 0, end = 0;

  Index size() const { return end - first; }
  bool contains(Index i) const { return i >= first && i < end; }
};

// One of `parts` nearly equal pieces of [0, count).
inline Range share_of(Index count, Index part, Index parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

// As share_of, but each piece begins at a multiple of `grain`, which is usually the lanes of a vector.
inline Range units_of(Index count, Index part, Index parts, Index grain) {
  const Range grains = share_of(ceil_div(count, grain), part, parts);
  return {grains.first * grain, std::min(count, grains.end * grain)};
}

}  // namespace cola
