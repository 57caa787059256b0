// Runs an engine on each model of a job. An ensemble's members learn on copies, which replace the models only once all
// have succeeded.
#pragma once

#include "common/workspace.h"
#include "online/job.h"

namespace cola::COLA_ISA {

// Zeros the parts of the results that no layer fills, because it is narrower or has fewer planes than another.
inline void clear_padding(const ModelCall& call) {
  const Design& design = call.design;
  const auto fills_all = [&](const LayerSpec& layer) {
    return layer.units == design.width && kStatePrivate + layer.cell.state == design.planes &&
           layer.cell.has_potential == design.layers[0].cell.has_potential &&
           layer.trace_planes == design.layers[0].trace_planes;
  };
  if (std::all_of(design.layers.begin(), design.layers.end(), fills_all)) return;
  for (const Array* result : {&call.results.state, &call.results.hidden, &call.results.potentials}) {
    if (!*result) continue;
    Index bytes = item_size(result->type);
    for (int axis = 0; axis < result->rank; ++axis) bytes *= result->shape[axis];
    std::fill_n(result->data, bytes, 0);
  }
}

class Staging {
 public:
  explicit Staging(const Job& job) : job_(job), count_(job.design.tensors.size()) {
    tensors_ = space_.take<void*>(job.models.size() * count_);
    for (std::size_t m = 0; m < job.models.size(); ++m) {
      for (Index i = 0; i < count_; ++i) {
        tensors_[m * count_ + i] = bytes(i) ? space_.take<char>(bytes(i)) : job.models[m].tensors[i];
      }
    }
  }

  Model copy_in(Index m) const {
    Model copy = job_.models[m];
    for (Index i = 0; i < count_; ++i) std::memcpy(tensors_[m * count_ + i], copy.tensors[i], bytes(i));
    copy.tensors = tensors_ + m * count_;
    return copy;
  }

  void copy_out(Index m) const {
    for (Index i = 0; i < count_; ++i) std::memcpy(job_.models[m].tensors[i], tensors_[m * count_ + i], bytes(i));
  }

 private:
  // 0 for a tensor that the call leaves as it is.
  Index bytes(Index i) const {
    const TensorSpec& tensor = job_.design.tensors[i];
    return tensor.learnt && job_.batch.targets ? tensor.size * item_size(job_.type) : 0;
  }

  const Job& job_;
  const Index count_;
  Workspace space_;
  void** tensors_;
};

// Calls run(call, parts) -> Fault for each model. One model's call takes about `work` vector multiply-adds, and can use
// `parts` threads. Whole models go to the threads instead where that keeps at least as many at work.
template <class Run>
void run_members(const Job& job, int parts, double work, const Runtime& runtime, Watch& watch, Fault* faults, Run run) {
  constexpr double kLeastWorkPerThread = 60000;
  const Index M = job.models.size();
  const auto run_member = [&](Index m, const Model& model) {
    const ModelCall call{job.design, model, job.batch[m], job.results[m]};
    clear_padding(call);
    faults[m] = run(call, parts);
  };
  if (M == 1) return run_member(0, job.models[0]);

  const int across = runtime.team_size(M * work / kLeastWorkPerThread, M);
  if (across >= parts) parts = 1;
  const Team team(parts == 1 ? across : 1, runtime, watch);
  const Staging staging(job);
  std::atomic<Index> next{0};
  std::atomic<bool> out_of_memory{false};
  const auto take_members = [&](int) {
    for (Index m = next++; m < M && !watch.stopped(); m = next++) {
      try {
        run_member(m, staging.copy_in(m));
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    }
  };
  team.each(take_members, 2 * kLanes<float> * work * M);
  if (out_of_memory) throw std::bad_alloc();
  if (watch.stopped() || std::count(faults, faults + M, kOk) < M || !job.batch.targets) return;
  team.each([&](int part) {
    const Range own = share_of(M, part, team.parts);
    for (Index m = own.first; m < own.end; ++m) staging.copy_out(m);
  });
}

}  // namespace cola::COLA_ISA
