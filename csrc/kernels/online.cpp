// Shares a call of the online layer out among threads: the units of one model, or the models of an ensemble.
#include "online/loop.h"

namespace cola::COLA_ISA {
namespace {

// In vector multiply-adds: what a thread must get per step to outweigh the barrier, and per call to be worth waking.
constexpr double kLeastPerStep = 9000, kLeastPerCall = 60000;

// With few rows, the time goes to reading the weights, as if there were more rows.
template <class Real>
double work_per_step(const Job& job) {
  const Design& d = job.design;
  const double fan_in = (2 * d.L - 1) * d.H + (d.tokens ? 0 : d.D), per_row = 2 * fan_in + 3 * d.K + 60 * d.L;
  const double work = std::max<Index>(job.batch.B, 2) * per_row * ceil_div(d.H, kLanes<Real>);
  return work * (job.batch.targets ? 1 : 0.5) * (d.spiking() ? 0.5 : 1);
}

template <class Real>
Fault run_model(const Job& job, Index m, const Model& target, const Runtime& runtime, Watch& watch, int size) {
  const Batch batch = job.batch[m];
  const Results results = job.results[m];
  Workspace space;

  Crew<Real> crew{job.design, job.models[m], target, batch, results, size, nullptr};
  Worker<Real>* workers = crew.workers =
      space.per_part(size, [&](int part) { return Worker<Real>(space, crew, part); });
  for (int rank = 0; rank < size; ++rank) workers[rank].introduce(workers);
  return run_loop(crew, runtime, watch);
}

// Where an ensemble's members leave what they learnt until all have succeeded.
template <class Real>
class Staging {
 public:
  explicit Staging(const Job& job) : models_(job.models) {
    if (!job.batch.targets) return;
    const Design& d = job.design;
    for (Model& model : models_) {
      void** weights = space_.take<void*>(d.L + 1);
      for (Index i = 0; i <= d.L; ++i) weights[i] = stand_in(model.weights[i], d.weight_rows(i) * d.weight_columns(i));
      model.weights = weights;
      model.stats = stand_in(model.stats, d.L * kStatRows * d.H);
      model.norms = stand_in(model.norms, kNormPre + d.L);
    }
  }

  const Model& operator[](Index m) const { return models_[m]; }

  void commit(const Team& team) const {
    team.each([&](int part) {
      const Range share = share_of(copies_.size(), part, team.parts);
      for (Index i = share.first; i < share.end; ++i) std::copy_n(copies_[i].from, copies_[i].count, copies_[i].to);
    });
  }

 private:
  struct Copy {
    Real *from, *to;
    Index count;
  };

  void* stand_in(void* array, Index count) {
    copies_.push_back({space_.take<Real>(count), static_cast<Real*>(array), count});
    return copies_.back().from;
  }

  Workspace space_;
  std::vector<Model> models_;
  std::vector<Copy> copies_;
};

template <class Real>
void run_ensemble(const Job& job, int threads, int per_model, const Runtime& runtime, Watch& watch, Fault* faults) {
  const Index M = job.models.size();
  const Staging<Real> staging(job);
  std::atomic<Index> next{0};
  std::atomic<bool> out_of_memory{false};
  const auto work = [&](int) {
    for (Index m; (m = next++) < M;) {
      try {
        if (!watch.stopped()) faults[m] = run_model<Real>(job, m, staging[m], runtime, watch, per_model);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    }
  };
  const Team team(threads, runtime, watch);
  team.each(work, 2 * kLanes<Real> * work_per_step<Real>(job) * job.batch.T * M);
  if (out_of_memory) throw std::bad_alloc();
  if (!watch.stopped() && std::count(faults, faults + M, kOk) == M) staging.commit(team);
}

template <class Real>
void run(const Job& job, const Runtime& runtime, Watch& watch, Fault* faults) {
  const Index M = job.models.size();
  const double step = work_per_step<Real>(job), call = step * (job.batch.T + 2);
  const int per_model =
      runtime.team_size(std::min(step / kLeastPerStep, call / kLeastPerCall), ceil_div(job.design.H, kLanes<Real>));
  if (M == 1) return void(faults[0] = run_model<Real>(job, 0, job.models[0], runtime, watch, per_model));
  const int across = runtime.team_size(M * call / kLeastPerCall, M);
  across >= per_model ? run_ensemble<Real>(job, across, 1, runtime, watch, faults)
                      : run_ensemble<Real>(job, 1, per_model, runtime, watch, faults);
}

}  // namespace
}  // namespace cola::COLA_ISA

template <>
void cola::run_online<cola::kIsa>(const Job& job, const Runtime& runtime, Watch& watch, Fault* faults) {
  using namespace COLA_ISA;
  job.type == Type::f32 ? run<float>(job, runtime, watch, faults) : run<double>(job, runtime, watch, faults);
}
