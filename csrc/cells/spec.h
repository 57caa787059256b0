// A cell's entry, as the bindings read it from cola_kernels/cells.py.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace cola {

struct ConstantSpec {
  double low, high, lr_ratio;
  bool logit;
};

struct CellSpec {
  std::string kernel;
  int gates, outputs, state;
  bool recurrent, separate_sums, self_connections, sparse, has_potential;
  std::vector<int> traced;
  std::vector<ConstantSpec> constants;
  std::map<std::string, double> options;
  double rate_penalty, target_rate;

  int planes() const { return outputs + state; }
  bool stateless() const { return !recurrent && traced.empty(); }

  double option(const std::string& name) const {
    const auto found = options.find(name);
    if (found == options.end()) throw std::invalid_argument("the cell " + kernel + " lacks the option " + name);
    return found->second;
  }
};

}  // namespace cola
