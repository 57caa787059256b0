// The list of cells.
#pragma once

#include "cells/egru.h"
#include "cells/gru.h"
#include "cells/lif.h"
#include "cells/lru.h"
#include "cells/lstm.h"
#include "cells/relu.h"
#include "cells/tanh.h"

namespace cola::COLA_ISA {

template <class Cell>
bool fits(const CellSpec& spec) {
  return spec.kernel == Cell::kName && spec.gates == Cell::kGates && spec.outputs == Cell::kOutputs &&
         spec.state == Cell::kState && int(spec.constants.size()) == Cell::kConstants &&
         spec.separate_sums == Cell::kSeparateSums;
}

template <class Cell, class... Others, class Call>
auto with_cell_among(const CellSpec& spec, Call call) {
  if (fits<Cell>(spec)) return call(Cell());
  if constexpr (sizeof...(Others) > 0) {
    return with_cell_among<Others...>(spec, call);
  } else {
    throw std::invalid_argument("the C++ back end has no cell " + spec.kernel + " with these gates and planes");
  }
}

// with_cell(spec, [&](auto cell) { using Cell = decltype(cell); ... }). Throws if there is no such cell.
template <class Call>
auto with_cell(const CellSpec& spec, Call call) {
  return with_cell_among<Tanh, Relu, Lif<false>, Lif<true>, Egru, Gru, Lstm, Lru>(spec, call);
}

}  // namespace cola::COLA_ISA
