// Which rows a scan visits, and in which order. Sequences are packed: step 0's rows come first, then step 1's.
#pragma once

#include "common/range.h"

namespace cola::scan {

constexpr Index kMostRows = 96;  // in one piece, so that its operands stay in the cache

// Where some rows' planes come from.
enum class Source { previous_step, first_state, reset };

// Neighbouring rows of one step that have the same source.
struct Piece {
  Index k;
  Range rows;
  Source source;
  bool ends_step;
};

// The steps of one direction, numbered k = 0 ... T - 1 in its forward order.
struct Steps {
  Index T = 0;
  const Index* starts = nullptr;  // [T + 1], by time
  bool reverse = false;
  const bool* resets = nullptr;  // packed; null for none

  Index time(Index k) const { return reverse ? T - 1 - k : k; }
  Index start(Index k) const { return starts[time(k)]; }
  // The step holds rows 0 to live - 1. There are none before the first step or after the last.
  Index live(Index k) const { return k < 0 || k >= T ? 0 : starts[time(k) + 1] - start(k); }

  // Those of `rows` that step k holds.
  Range held(Index k, Range rows) const { return {rows.first, std::clamp(live(k), rows.first, rows.end)}; }

  // The rows for which this piece is the last step.
  Range ending(const Piece& piece) const { return {held(piece.k + 1, piece.rows).end, piece.rows.end}; }

  // The first piece of some rows that step k holds.
  Piece piece(Index k, Range rows) const {
    const Index carried = held(k - 1, rows).end;
    Source source = carried > rows.first ? Source::previous_step : Source::first_state;
    Index end = carried > rows.first ? carried : rows.end;
    if (resets) {
      const bool* flags = resets + start(k);
      end = std::find(flags + rows.first, flags + end, !flags[rows.first]) - flags;
      if (flags[rows.first]) source = Source::reset;
    }
    const Index count = end - rows.first;
    if (count > kMostRows) end = rows.first + ceil_div(count, ceil_div(count, kMostRows));
    return {k, {rows.first, end}, source, end == rows.end};
  }
};

// Goes through the pieces of some rows, a step at a time.
class Cursor {
 public:
  Cursor() = default;
  Cursor(const Steps& steps, Range rows, Range ks, bool backwards)
      : steps_(&steps), rows_(rows), ks_(ks), stride_(backwards ? -1 : 1), k_(backwards ? ks.end : ks.first - 1) {
    next_step();
  }

  bool done() const { return !ks_.contains(k_); }
  Piece peek() const { return steps_->piece(k_, left_); }

  Piece next() {
    const Piece piece = peek();
    left_.first = piece.rows.end;
    if (piece.ends_step) next_step();
    return piece;
  }

 private:
  void next_step() {
    do {
      k_ += stride_;
      left_ = steps_->held(k_, rows_);
    } while (!done() && !left_.size());
  }

  const Steps* steps_ = nullptr;
  Range rows_, ks_, left_;
  Index stride_ = 1, k_ = 0;
};

}  // namespace cola::scan
