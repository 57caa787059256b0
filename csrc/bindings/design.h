// Reads a Design of cola_kernels/spec/design.py. That takes a while, so Python does it once and keeps the result.
#pragma once

#include "bindings/cells.h"
#include "bindings/reading.h"

namespace cola {

// The position of a record's text field among `choices`.
inline int choice(py::handle record, const char* name, std::initializer_list<const char*> choices) {
  const auto found = std::find(choices.begin(), choices.end(), field<std::string>(record, name));
  require(found != choices.end(), name);
  return found - choices.begin();
}

inline LossSpec read_loss(py::handle entry) {
  LossSpec loss;
  loss.name = field<std::string>(entry, "name");
  loss.ids = field<bool>(entry, "ids");
  loss.scores = field<bool>(entry, "scores");
  loss.outputs_per_target = field<int>(entry, "outputs_per_target");
  loss.low = field<double>(entry, "low");
  loss.high = field<double>(entry, "high");
  return loss;
}

inline std::vector<TensorSpec> read_tensor_specs(py::handle entries) {
  std::vector<TensorSpec> tensors;
  for (py::handle entry : entries) {
    TensorSpec tensor{field<std::string>(entry, "name"), {}, 1, field<bool>(entry, "learnt")};
    for (py::handle extent : entry.attr("shape")) {
      tensor.shape.push_back(extent.cast<Index>());
      require(tensor.shape.back() >= 1 && !__builtin_mul_overflow(tensor.size, tensor.shape.back(), &tensor.size),
              "a size");
    }
    tensors.push_back(tensor);
  }
  return tensors;
}

inline Design read_design(py::handle given) {
  Design d;
  d.tensors = read_tensor_specs(given.attr("tensors"));
  const auto slot = [&](const std::string& name) {
    const auto found = std::find_if(d.tensors.begin(), d.tensors.end(), [&](auto& t) { return t.name == name; });
    return found == d.tensors.end() ? kAbsent : Slot(found - d.tensors.begin());
  };
  const auto slots = [&](const std::string& name) {
    return WeightSlots{slot(name), slot(name + "_lead"), slot(name + "_moments")};
  };
  for (py::handle entry : given.attr("layers")) {
    const std::string suffix = "_l" + std::to_string(d.layers.size());
    LayerSpec layer;
    layer.cell = read_cell(entry.attr("cell"));
    layer.inputs = field<Index>(entry, "inputs");
    layer.units = field<Index>(entry, "units");
    layer.centred_rows = field<Index>(entry, "centred_rows");
    layer.trace_planes = field<Index>(entry, "trace_planes");
    layer.tokens = field<bool>(entry, "tokens");
    layer.learns_constants = given.attr("learns_constants")(entry).cast<bool>();
    layer.slots = slots("weight" + suffix);
    layer.centre = slot("centre" + suffix);
    require(layer.inputs >= 1 && layer.inputs <= 1 << 30 && layer.units <= 1 << 30, "a size");
    require(d.layers.empty() || (!layer.tokens && layer.inputs == d.layers.back().outputs()), "a layer's inputs");
    d.layers.push_back(layer);
  }
  d.L = d.layers.size();
  d.D = field<Index>(given, "input_size");
  d.K = field<Index>(given, "outputs");
  d.output_size = field<Index>(given, "output_size");
  d.width = field<Index>(given, "width");
  d.planes = field<Index>(given, "planes");
  d.trace_planes = field<Index>(given, "trace_planes");
  d.tokens = field<bool>(given, "tokens");
  d.ramp = field<bool>(given, "ramp");
  d.last_step_only = choice(given, "sequence_loss", {"all", "last"}) == 1;
  d.loss = read_loss(given.attr("loss"));
  d.update = Update(choice(given, "update", {"normalized", "sgd", "adam"}));
  d.rule = CreditRule(choice(given, "rule", {"cola", "bptt", "eprop"}));
  d.window = field<Index>(given, "window");
  require(d.window >= 1 && (d.update != (d.rule == CreditRule::cola ? Update::adam : Update::normalized)), "the rule");
  d.readout = slots("readout");
  d.stats = slot("stats");
  d.norms = slot("norms");
  d.neurons = slot("neurons");
  d.neurons_moments = slot("neurons_moments");
  d.stat_rows = d.tensors.at(d.stats).shape[1];
  d.constant_rows = d.neurons == kAbsent ? 0 : d.tensors[d.neurons].shape[1];
  return d;
}

}  // namespace cola
