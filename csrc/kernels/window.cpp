// A net that learns a window at a time. Parts take units. They meet after each step of a recurrent layer, forward and
// back, twice around the loss, and once for the gradient's norm. No weight ever passes from one part to another.
#include "losses/all.h"
#include "online/members.h"
#include "window/job.h"
#include "window/worker.h"

namespace cola::COLA_ISA::scan {
namespace {

// In vector multiply-adds: what a thread must get per step to outweigh the meetings, and per call to be worth waking.
constexpr double kLeastPerStep = 7000, kLeastPerCall = 60000;

// With few rows, the time goes to reading and updating the weights, as if there were more rows.
template <class Real>
double work_per_step(const Job& job) {
  constexpr double kCellWork = 60, kUpdateWork = 24, kTraceWork = 8;
  const Design& design = job.design;
  const double rows = std::max<Index>(job.batch.B, 2), window = std::min(design.window, job.batch.T);
  double work = 0;
  for (const LayerSpec& layer : design.layers) {
    const double readout = &layer == &design.layers.back() ? design.K * layer.cell.outputs : 0;
    const double weights = layer.weight_rows() * layer.cell.gates + readout;
    const double used =
        (weights - (layer.tokens ? layer.inputs * layer.cell.gates : 0)) * (layer.cell.sparse ? 0.5 : 1);
    const double traces = design.trace_planes ? layer.trace_planes * (1 + kTraceWork / window) : 0;
    const double per_vector =
        rows * (3 * used + kCellWork * layer.cell.gates + traces) + kUpdateWork * weights / window;
    work += per_vector * ceil_div(layer.units, kLanes<Real>);
  }
  return work;
}

// Runs a scan of each of a thread's parts to its end.
template <class ScanOf>
void run_scan(Thread& thread, ScanOf scan_of) {
  bool more = true;
  while (more) {
    thread.each([&](int p) { more = scan_of(p).advance(); });
    if (scan_of(thread.parts.first).meets()) thread.sync();
  }
}

template <class Real>
void run_forward(const Design& design, WindowWorker<Real>* workers, Thread& thread) {
  WindowWorker<Real>& first = workers[thread.parts.first];
  for (Index l = 0; l < design.L; ++l) {
    thread.each([&](int p) { workers[p].layers[l].forward().start(workers[p].layers[l].steps()); });
    run_scan(thread, [&](int p) -> ForwardScan<Real>& { return workers[p].layers[l].forward(); });
    thread.each([&](int p) { workers[p].layers[l].retire_rows(); });
    if (l + 1 < design.L && !first.layers[l].forward().meets()) thread.sync();
  }
  thread.each([&](int p) { workers[p].readout.forward(workers[p].layers[design.L - 1].slice.h); });
  if (!first.readout.answers()) return;
  thread.sync();
  thread.each([&](int p) { workers[p].readout.compare(); });
}

template <class Real>
void run_backward(const ModelCall& call, WindowWorker<Real>* workers, Thread& thread) {
  WindowWorker<Real>& first = workers[thread.parts.first];
  const Index top = call.design.L - 1;
  thread.sync();
  thread.each([&](int p) { workers[p].readout.backward(first.layers[top].has_backward()); });
  for (Index l = top; l >= 0 && first.layers[l].has_backward(); --l) {
    thread.each([&](int p) { workers[p].start_backward(l); });
    run_scan(thread, [&](int p) -> BackwardScan<Real>& { return workers[p].layers[l].backward(); });
  }
  if (call.results.input_grad) thread.each([&](int p) { workers[p].write_input_gradient(); });
}

// `operations` is the rough cost of one window.
template <class Real>
Fault run_windows(const ModelCall& call, WindowWorker<Real>* workers, const Team& team, double operations,
                  Watch& watch) {
  Fault fault = kOk;
  team.loop(operations, [&](Thread& thread, Index n) {
    if (n == 0) {
      thread.each([&](int p) { workers[p].copy_in(); });
      thread.sync();
    }
    thread.each([&](int p) { workers[p].window.read_next(); });
    run_forward(call.design, workers, thread);
    if (workers[thread.parts.first].backpropagates()) run_backward(call, workers, thread);
    thread.each([&](int p) { workers[p].report(n, watch); });
    thread.sync();
    bool more = false;
    thread.each([&](int p) { more = workers[p].update(n); });
    if (more) return true;

    thread.each([&](int p) { workers[p].inspect(n, watch); });
    thread.sync();
    thread.each([&](int p) {
      const Fault verdict = workers[p].finish(n);
      if (p == 0) fault = verdict;
    });
    return false;
  });
  return fault;
}

template <class Real>
void run(const Job& job, const Runtime& runtime, Watch& watch, Fault* faults) {
  const Design& design = job.design;
  const LossKernel<Real> loss = find_loss<Real>(design.loss);
  std::vector<Shape<Real>> shapes;
  Index vectors = design.width;
  for (const LayerSpec& layer : design.layers) {
    const bool sparse_inputs = !layer.tokens && (shapes.empty() ? layer.cell : shapes.back().cell).sparse;
    shapes.push_back({layer.cell, find_cell<Real>(layer.cell), layer.inputs, layer.units, layer.tokens, sparse_inputs});
    vectors = std::min(vectors, ceil_div(layer.units, kLanes<Real>));
  }
  const Index steps = std::min(design.window, job.batch.T), rows = steps * job.batch.B;
  const double step = work_per_step<Real>(job), work = step * (job.batch.T + steps);
  const int most_parts = runtime.team_size(std::min(step / kLeastPerStep, work / kLeastPerCall), vectors);

  run_members(job, most_parts, work, runtime, watch, faults, [&](const ModelCall& call, int parts) {
    Workspace space;
    SharedLayer<Real>* layers = space.take<SharedLayer<Real>>(design.L);
    bool passes_down = bool(call.results.input_grad);
    for (Index l = 0; l < design.L; ++l) {
      new (layers + l) SharedLayer<Real>(space, shapes[l], passes_down, parts, call.batch.B, rows);
      passes_down |= call.model.layer_lr_ratios[l] != 0;
    }
    const SharedReadout<Real> readout{loss, {space, parts, rows, design.K, 1}, space.matrix<Real>(rows, design.K)};
    const SharedNet<Real> net{call, parts, layers, readout, space.take<Note>(2 * parts)};
    auto* workers = space.per_part(parts, [&](int part) { return WindowWorker<Real>(space, net, part); });
    return run_windows(call, workers, Team(parts, runtime, watch), 1e3 + 2 * kLanes<Real> * step * steps, watch);
  });
}

}  // namespace
}  // namespace cola::COLA_ISA::scan

template <>
void cola::run_window<cola::kIsa>(const Job& job, const Runtime& runtime, Watch& watch, Fault* faults) {
  using namespace COLA_ISA::scan;
  job.type == Type::f32 ? run<float>(job, runtime, watch, faults) : run<double>(job, runtime, watch, faults);
}
