// The passes of a layer with fixed weights: one direction after the other, each on all the threads it can use.
#include <optional>

#include "scan/cola_scan.h"
#include "scan/direction.h"
#include "scan/forward.h"
#include "scan/traces.h"

namespace cola::COLA_ISA::scan {
namespace {

using cola::scan::Backward;
using cola::scan::kGainRows;
using cola::scan::kPrevRows;

// One part's work, as the team sees it.
struct Stages {
  virtual void start() = 0;
  virtual bool advance() = 0;  // returns whether there is more
  virtual void finish(Watch& watch) = 0;
};

// If the parts `meet`, they do so after each advance. That takes about `per_advance` operations.
void run_stages(const Team& team, Stages* const* parts, bool meet, double per_advance, double in_all, Watch& watch) {
  if (!meet) {
    const auto alone = [&](int part) {
      parts[part]->start();
      while (parts[part]->advance()) {
        if (!watch.go_on(per_advance)) return;
      }
      parts[part]->finish(watch);
    };
    return team.each(alone, in_all);
  }
  team.loop(per_advance, [&](Thread& thread, Index n) {
    bool more = false;
    thread.each([&](int part) {
      if (n == 0) parts[part]->start();
      more = parts[part]->advance();
    });
    thread.sync();
    if (!more) thread.each([&](int part) { parts[part]->finish(watch); });
    return more;
  });
}

template <class Real, class Part>
void run_parts(const Direction<Real>& d, Part* parts, bool meet, const Runtime& runtime, Watch& watch) {
  Stages* stages[kMaxThreads];
  for (int part = 0; part < d.split.parts; ++part) stages[part] = parts + part;
  const double per_row = 2.0 * d.layer.Z() * d.layer.cell->gates * d.layer.U;
  const Index rows = meet && d.layer.cell->recurrent ? std::min(d.layer.B, kBlockRows) : kBlockRows;
  run_stages(Team(d.split.parts, runtime, watch), stages, meet, per_row * rows, per_row * d.layer.N(), watch);
}

// Of a contiguous array [B, S, Z G + C, U].
template <class Real>
TraceView<Real> traces_of(const Array& array, const Slice<Real>& slice) {
  const Index entries = array.shape[2] * slice.U;
  return {array.at<Real>() + slice.first_unit(), array.shape[1] * entries, entries, slice.U};
}

template <class Real>
Operand<Real> operand(Workspace& space, const Array& weight, const Slice<Real>& slice, bool forward, Index uses) {
  return weight && uses > 0 ? Operand<Real>(space, matrix_of<Real>(weight), slice.gates, forward, uses)
                            : Operand<Real>();
}

template <class Real>
class alignas(64) ForwardPart final : public Stages {
 public:
  ForwardPart(Workspace& space, const Direction<Real>& d, int part)
      : d_(d),
        slice_(d.slice(space, part)),
        scan_(space, slice_, operand(space, d.weights.w_xh, slice_, true, slice_.most_rows),
              operand(space, d.weights.w_hh, slice_, true, d.recurrent_uses(slice_, bool(d.layer.state[0])))) {
    if (d.layer.traces) traces_.emplace(space, slice_, d.layer.T, ParameterGradients<Real>{});
  }

  // Traces read all units' h.
  bool meets() const { return scan_.meets() && (d_.layer.T > 1 || traces_); }

  void start() override {
    d_.read_constants(slice_);
    d_.read_biases(slice_);
    scan_.start({0, d_.layer.T});
  }

  bool advance() override { return scan_.advance(); }

  void finish(Watch& watch) override {
    if (!traces_) return;
    const TraceView<Real> from = traces_of(d_.layer.traces, slice_), to = traces_of(d_.results.traces, slice_);
    const Index T = d_.layer.T;
    for (Index b = slice_.rows.first; b < slice_.rows.end && watch.go_on(traces_->operations_per_row(T)); ++b) {
      traces_->run(b, T, from, to, nullptr);
    }
  }

 private:
  const Direction<Real>& d_;
  const Slice<Real> slice_;
  ForwardScan<Real> scan_;
  std::optional<Traces<Real>> traces_;
};

// The sums that the parts of a backward pass exchange. A part with rows of its own has these to itself.
template <class Real>
struct Exchange {
  Partials<Real> fed_back, inputs;

  Exchange(Workspace& space, const Layer& layer, const Backward& job, int parts, Index rows) {
    if (layer.cell->recurrent && (job.state_grad[0] || (parts > 1 && !job.cola.stats))) {
      fed_back = Partials<Real>(space, parts, rows, layer.U);
    }
    if (job.input_grad) inputs = Partials<Real>(space, parts, Gradients<Real>::capacity(layer.N()), layer.D);
  }
};

template <class Real, template <class> class Scan>
class alignas(64) BackwardPart final : public Stages {
 public:
  // `shared` is null if the parts take rows.
  template <class... Rule>
  BackwardPart(Workspace& space, const Direction<Real>& d, const Backward& job, int part, const Exchange<Real>* shared,
               const Rule&... rule)
      : d_(d),
        job_(job),
        slice_(d.slice(space, part)),
        exchange_(shared ? *shared : Exchange<Real>(space, d.layer, job, 1, slice_.rows.size())),
        tile_(is_one_block() ? space.matrix<Real>(Direction<Real>::kTileRows, std::max(slice_.U, slice_.D + 1))
                             : Matrix<Real>{}),
        scan_(space, slice_, make_gradients(space, shared ? part : 0), incoming(),
              operand(space, d.weights.w_hh, slice_, false, recurrent_uses()), exchange_.fed_back,
              bool(job.state_grad[0]), rule...) {
    if (d.layer.traces && sums().weight.data) traces_.emplace(space, slice_, 0, sums());
  }

  const ParameterGradients<Real>& sums() const { return scan_.gradients.sums; }
  bool meets() const { return scan_.meets() || (slice_.shares_rows && job_.state_grad[0]); }

  void start() override {
    d_.read_constants(slice_);
    for (int n = 0; n < slice_.cell.planes(); ++n) {
      const Matrix<Real> given = job_.cola.stats ? Matrix<Real>{} : d_.plane(job_.g_state, n);
      copy_rows_in(given.data ? given.from(slice_.rows.first, slice_.first_unit()) : slice_.zeros(), slice_.rows.size(),
                   slice_.units, scan_.carry.from(0, n * slice_.pitch));
    }
    scan_.start({0, d_.layer.T});
  }

  bool advance() override { return scan_.advance(); }

  void finish(Watch& watch) override {
    for (int n = 0; n < slice_.cell.planes(); ++n) {
      if (const Matrix<Real> to = d_.plane(job_.state_grad, n); to.data) scan_.write_state_gradient(n, to);
    }
    for (Index b = slice_.rows.first; traces_ && b < slice_.rows.end; ++b) {
      if (!watch.go_on(traces_->operations_per_row(0))) return;
      traces_->run(b, 0, traces_of(d_.layer.traces, slice_), {}, scan_.carry[b - slice_.rows.first]);
    }
    if (!job_.weight_grads[0].w_xh || !has_all_rows()) return;
    const Weights& to = job_.weight_grads[d_.index];
    tile_.data ? d_.write_block(scan_.gradients.block(), slice_, tile_, to)
               : d_.write_sum(sums().weight, slice_.gates, to);
    d_.write_constants(sums().constants, slice_.gates.units, to);
  }

 private:
  bool has_all_rows() const { return d_.split.by_units || d_.split.parts == 1; }

  // The gradient of one block of rows goes straight to torch's layout, and needs no sum.
  bool is_one_block() const {
    constexpr Index kMostSparseRows = 8;
    return job_.weight_grads[0].w_xh && has_all_rows() && !d_.layer.traces &&
           d_.layer.N() <= (slice_.cell.sparse ? kMostSparseRows : kBlockRows);
  }

  Gradients<Real> make_gradients(Workspace& space, int peer) const {
    ParameterGradients<Real> sums;
    if (job_.weight_grads[0].w_xh) {
      if (!tile_.data) sums.weight = Panels<Real>(space, slice_.Z(), slice_.gates.width());
      sums.constants = {space.take<Real>(slice_.constant_count() * slice_.pitch), slice_.pitch};
    }
    InputGradient<Real> inputs{{}, d_.index == 1, {}, exchange_.inputs};
    if (job_.input_grad) {
      inputs.to = {job_.input_grad.at<Real>(), slice_.D};
      inputs.w_xh = operand(space, d_.weights.w_xh, slice_, false, slice_.most_rows);
    }
    return Gradients<Real>(space, slice_, sums, inputs, peer, tile_.data);
  }

  Incoming<Real> incoming() const {
    return {sequence_of<Real>(job_.g).from_column(d_.index * slice_.H() + slice_.first_unit()), slice_.U};
  }

  Index recurrent_uses() const {
    const bool to_first_state = bool(job_.state_grad[0]);
    return job_.cola.stats ? to_first_state * slice_.rows.size() : d_.recurrent_uses(slice_, to_first_state);
  }

  const Direction<Real>& d_;
  const Backward& job_;
  const Slice<Real> slice_;
  const Exchange<Real> exchange_;
  const Matrix<Real> tile_;  // only for one block
  Scan<Real> scan_;
  std::optional<Traces<Real>> traces_;
};

template <class Real>
void run_forward(const Layer& layer, const Results& results, const Runtime& runtime, Watch& watch) {
  const Split split = Split::of<Real>(layer, 1, false, runtime);
  for (int index = 0; index < layer.directions && !watch.stopped(); ++index) {
    Workspace space;
    Direction<Real> d(layer, results, index, split);
    if (layer.traces && !d.tape.data) d.tape = space.matrix<Real>(layer.N(), d.shape.tape_planes() * layer.U);
    auto* parts = space.per_part(split.parts, [&](int part) { return ForwardPart<Real>(space, d, part); });
    run_parts(d, parts, parts->meets(), runtime, watch);
  }
}

// Parts that took rows each have a term of every gradient. They add those up a run of units at a time.
template <class Real>
void add_up(const Direction<Real>& d, const BackwardPart<Real, BackwardScan>* parts, const Weights& to,
            const Runtime& runtime, Watch& watch) {
  const ParameterGradients<Real>& total = parts[0].sums();
  const auto add = [](const Real* term, Index first, Index end, Real* sum) {
    for (Index i = first; i < end; i += kLanes<Real>) store(sum + i, load(sum + i) + load(term + i));
  };
  const Team team(team_size(2.0 * d.split.parts * total.weight.size() / kLanes<Real>, d.split.parts, runtime), runtime,
                  watch);
  team.each([&](int share) {
    const Range own = units_of(total.weight.size(), share, team.parts, kLanes<Real>);
    for (int part = 1; part < d.split.parts; ++part) {
      const ParameterGradients<Real>& term = parts[part].sums();
      add(term.weight.data, own.first, own.end, total.weight.data);
      if (!share)
        add(term.constants.data, 0, d.layer.cell->constants.size() * term.constants.stride, total.constants.data);
    }
  });
  d.write_sum(total.weight, {d.layer.cell->gates, d.layer.U, {0, d.layer.U}}, to);
  d.write_constants(total.constants, {0, d.layer.U}, to);
}

template <class Real>
void run_exact(const Layer& layer, const Results& results, const Backward& job, const Runtime& runtime, Watch& watch) {
  const Split split = Split::of<Real>(layer, 2, false, runtime);
  for (int index = 0; index < layer.directions && !watch.stopped(); ++index) {
    Workspace space;
    const Direction<Real> d(layer, results, index, split);
    std::optional<Exchange<Real>> shared;
    if (split.by_units) shared.emplace(space, layer, job, split.parts, layer.B);
    auto* parts = space.per_part(split.parts, [&](int part) {
      return BackwardPart<Real, BackwardScan>(space, d, job, part, shared ? &*shared : nullptr);
    });
    run_parts(d, parts, parts->meets(), runtime, watch);
    if (!split.by_units && split.parts > 1 && job.weight_grads[0].w_xh && !watch.stopped()) {
      add_up(d, parts, job.weight_grads[index], runtime, watch);
    }
  }
}

template <class Real>
void run_cola(const Layer& layer, const Results& results, const Backward& job, const Runtime& runtime, Watch& watch) {
  const Split split = Split::of<Real>(layer, 2, true, runtime);
  const Index H = layer.H(), stat_count = layer.directions * kGainRows * H;
  std::vector<Real> moved(stat_count + (job.cola.prev ? kPrevRows * layer.B * H : 0));
  std::atomic<bool> spoilt{false};
  for (int index = 0; index < layer.directions && !watch.stopped(); ++index) {
    Workspace space;
    const Direction<Real> d(layer, results, index, split);
    ColaCall<Real> call{job.cola, spoilt};
    call.g = sequence_of<Real>(job.g).from_column(index * H);
    call.g_last = d.plane(job.g_state, 0);
    call.stats = matrix_of<Real>(job.cola.stats[index]);
    call.new_stats = {moved.data() + index * kGainRows * H, H};
    call.prev = {job.cola.prev.at<Real>(), H};
    call.new_prev = {moved.data() + stat_count, H};
    const Exchange<Real> shared(space, layer, job, split.parts, layer.B);
    auto* parts = space.per_part(
        split.parts, [&](int part) { return BackwardPart<Real, ColaScan>(space, d, job, part, &shared, call); });
    run_parts(d, parts, parts->meets(), runtime, watch);
  }
  if (!job.cola.track || spoilt || watch.stopped()) return;
  std::copy_n(moved.begin(), stat_count, job.cola.stats.at<Real>());
  std::copy(moved.begin() + stat_count, moved.end(), job.cola.prev.at<Real>());
}

}  // namespace
}  // namespace cola::COLA_ISA::scan

template <>
void cola::scan::forward<cola::kIsa>(const Layer& layer, const Results& results, const Runtime& runtime, Watch& watch) {
  using namespace COLA_ISA::scan;
  (layer.type == Type::f32 ? run_forward<float> : run_forward<double>)(layer, results, runtime, watch);
}

template <>
void cola::scan::backward<cola::kIsa>(const Layer& layer, const Results& results, const Backward& job,
                                      const Runtime& runtime, Watch& watch) {
  using namespace COLA_ISA::scan;
  const auto run = job.cola.stats ? (layer.type == Type::f32 ? run_cola<float> : run_cola<double>)
                                  : (layer.type == Type::f32 ? run_exact<float> : run_exact<double>);
  run(layer, results, job, runtime, watch);
}
