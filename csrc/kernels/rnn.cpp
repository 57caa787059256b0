// The passes of a layer with fixed weights: one direction after the other, each on all the threads it can use.
#include "rnn/cola_scan.h"
#include "rnn/gradients.h"
#include "rnn/recurrence.h"

namespace cola::COLA_ISA {
namespace {

template <class Real>
void run_forward(const rnn::Layer& layer, const Array& h_n, const Runtime& runtime, Watch& watch) {
  const Split<Real> split(layer, layer.H + layer.D, runtime);
  for (int index = 0; index < layer.directions; ++index) {
    Workspace space;
    const Direction<Real> direction{layer, index};
    run_scan<ForwardScan<Real>>(layer, split, runtime, space, watch, direction, matrix_of<Real>(h_n[index]));
  }
}

template <class Real>
void run_backward(const rnn::Layer& layer, const rnn::Backward& job, const Runtime& runtime, Watch& watch) {
  constexpr double kRuleWork = 30;  // per vector of delta, in multiply-adds that take as long
  const Index H = layer.H, vectors = ceil_div(H, kLanes<Real>);
  const double work = (layer.N() + 4.0) * vectors * (H + layer.D + kRuleWork);
  const int for_rule = team_size(work, vectors, runtime), for_products = team_size(work, ceil_div(H, 6), runtime);
  // A narrow layer has too few vectors of units to keep all threads at work on its products.
  const bool weights_in_scan = job.stats && job.wants_weights() && for_rule >= for_products;
  const bool weights_after = job.wants_weights() && !weights_in_scan;
  std::vector<Real> stats(layer.directions * rnn::kGainRows * H);
  std::atomic<bool> spoilt{false};
  for (int index = 0; index < layer.directions; ++index) {
    Workspace space;
    const Signals<Real> signals{{layer, index}, job, space.matrix<Real>(layer.N(), H)};
    if (job.stats) {
      const Tracked<Real> tracked{{&stats[index * rnn::kGainRows * H], H}, spoilt};
      run_workers<ColaScan<Real>>(for_rule, runtime, space, watch, signals, tracked, weights_in_scan);
    } else {
      const Split<Real> split(layer, H, runtime);
      run_scan<BpttScan<Real>>(layer, split, runtime, space, watch, signals);
    }
    if (weights_after || job.input_grad || job.h_0_grad) {
      run_workers<Gradients<Real>>(for_products, runtime, space, watch, signals, weights_after);
    }
  }
  if (job.stats && job.track && !spoilt && !watch.stopped())
    std::copy(stats.begin(), stats.end(), job.stats.at<Real>());
}

}  // namespace
}  // namespace cola::COLA_ISA

template <>
void cola::rnn::forward<cola::kIsa>(const Layer& layer, const Array& h_n, const Runtime& runtime, Watch& watch) {
  using namespace COLA_ISA;
  (layer.type == Type::f32 ? run_forward<float> : run_forward<double>)(layer, h_n, runtime, watch);
}

template <>
void cola::rnn::backward<cola::kIsa>(const Layer& layer, const Backward& job, const Runtime& runtime, Watch& watch) {
  using namespace COLA_ISA;
  (layer.type == Type::f32 ? run_backward<float> : run_backward<double>)(layer, job, runtime, watch);
}
