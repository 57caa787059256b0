// The fixed net. Each lane of a vector is one series, so a unit reads any outputs without a gather, and pooling needs
// no sum across lanes. A part owns whole groups of series, and parts never meet.
#include "cells/lru.h"
#include "common/workspace.h"
#include "pooled/job.h"

namespace cola::COLA_ISA::pooled {

using namespace cola::pooled;
using cola::pooled::Job;
using V = Vec<float>;
using Ints = Vec<std::int32_t>;

constexpr int kRows = kLanes<float>;
constexpr int kBlock = 32;           // steps whose outputs stay in the cache while the units read them
constexpr int kStride = kBlock + 1;  // an output's values in a block, after the one before it
constexpr int kEarlier = kTaps - 1;  // inputs before a block that its filter reads
constexpr int kLruNumbers = Lru::kConstants + Lru::kDerived;

class alignas(64) Worker {
 public:
  Worker(Workspace& space, const Job& job, const float* constants)
      : job_(job),
        constants_(constants),
        state_size_(job.banks * 2 * job.resonators),
        pools_size_(job.banks * job.units * kPools),
        state_(space.take<V>(state_size_)),
        pools_(space.take<V>(pools_size_)),
        inputs_(space.take<V>((kEarlier + kBlock) * job.channels)),
        outputs_(space.take<V>(2 * job.resonators * kStride)) {}

  // Runs up to kRows series from their state to their ends.
  void run(Range rows, Watch& watch, double operations_per_step) {
    Ints lengths{};
    Index shortest = job_.steps, longest = 0;
    for (Index lane = 0; lane < rows.size(); ++lane) {
      lengths[lane] = std::int32_t(job_.lengths[rows.first + lane]);
      shortest = std::min<Index>(shortest, lengths[lane]);
      longest = std::max<Index>(longest, lengths[lane]);
    }
    to_lanes(job_.state, state_size_, rows, state_, state_size_);
    to_lanes(job_.pools, pools_size_, rows, pools_, pools_size_);
    for (Index first = 0; first < longest && watch.go_on(kBlock * operations_per_step); first += kBlock) {
      const int steps = int(std::min<Index>(kBlock, longest - first));
      const Index D = job_.channels;
      to_lanes(job_.inputs + first * D, (kEarlier + job_.steps) * D, rows, inputs_, (kEarlier + steps) * D);
      for (Index bank = 0; bank < job_.banks; ++bank) {
        mix(bank, steps);
        resonate(bank, steps);
        keep_state(bank, steps, lengths - std::int32_t(first), std::clamp<Index>(shortest - first, 0, steps));
        pool(bank, steps);
      }
    }
    from_lanes(state_, state_size_, rows, job_.state);
    from_lanes(pools_, pools_size_, rows, job_.pools);
  }

 private:
  static void to_lanes(const float* from, Index stride, Range rows, V* to, Index count) {
    for (Index i = 0; i < count; ++i) {
      to[i] = V{};
      float* lanes = reinterpret_cast<float*>(to + i);
      for (Index lane = 0; lane < rows.size(); ++lane) lanes[lane] = from[(rows.first + lane) * stride + i];
    }
  }

  static void from_lanes(const V* from, Index count, Range rows, float* to) {
    for (Index i = 0; i < count; ++i) {
      for (Index lane = 0; lane < rows.size(); ++lane) to[(rows.first + lane) * count + i] = from[i][lane];
    }
  }

  // Output 2j is Re c of resonator j, and 2j + 1 is Im c.
  V* output(Index index) const { return outputs_ + index * kStride; }

  // Mixes the channels, and filters each mixture into `sums_`.
  void mix(Index bank, int steps) {
    const Index D = job_.channels;
    const float* mixtures = job_.mixtures + bank * kMixtures * D;
    const float* filter = job_.filters + bank * kTaps;
    V mixed[kEarlier + kBlock][kMixtures];
    for (int t = 0; t < kEarlier + steps; ++t) {
      V sum[kMixtures] = {};
      for (Index d = 0; d < D; ++d) {
        unroll<kMixtures>([&](auto m) COLA_LAMBDA { sum[m()] += mixtures[m() * D + d] * inputs_[t * D + d]; });
      }
      unroll<kMixtures>([&](auto m) COLA_LAMBDA { mixed[t][m()] = sum[m()]; });
    }
    for (int t = 0; t < steps; ++t) {
      for (int m = 0; m < kMixtures; ++m) {
        sums_[t][m] = filter[0] * mixed[t][m] + filter[1] * mixed[t + 1][m] + filter[2] * mixed[t + 2][m];
      }
    }
  }

  // Runs kMixtures resonators side by side, which hides the latency of each one's recurrence.
  void resonate(Index bank, int steps) {
    for (Index j = 0; j < job_.resonators; j += kMixtures) {
      const V* state = state_ + 2 * (bank * job_.resonators + j);
      const float* constants = constants_ + (bank * job_.resonators + j) * kLruNumbers;
      V* outputs = output(2 * j);
      Unit<V> units[kMixtures];
      unroll<kMixtures>([&](auto m) COLA_LAMBDA {
        Unit<V>& u = units[m()];
        unroll<kLruNumbers>([&](auto k) COLA_LAMBDA { u.p[k()] = splat(constants[m() * kLruNumbers + k()]); });
        outputs[2 * m() * kStride] = u.before[0] = state[2 * m()];
        outputs[(2 * m() + 1) * kStride] = u.before[1] = state[2 * m() + 1];
      });
      for (Index t = 0; t < steps; ++t) {
        unroll<kMixtures>([&](auto m) COLA_LAMBDA {
          Unit<V>& u = units[m()];
          u.x[0] = sums_[t][m()];
          Lru::forward(u, nullptr);
          outputs[2 * m() * kStride + 1 + t] = u.before[0] = u.after[0];
          outputs[(2 * m() + 1) * kStride + 1 + t] = u.before[1] = u.after[1];
        });
      }
    }
  }

  // A series' state is its outputs at its last step. Those after its end become 0, which no pool notices.
  void keep_state(Index bank, int steps, Ints steps_left, Index shared_steps) {
    for (Index i = 0; i < 2 * job_.resonators; ++i) {
      V* outputs = output(i);
      V last = outputs[shared_steps];
      for (int t = int(shared_steps); t < steps; ++t) {
        const Ints live = steps_left > t;
        last = live ? outputs[1 + t] : last;
        outputs[1 + t] = live ? outputs[1 + t] : V{};
      }
      state_[bank * 2 * job_.resonators + i] = last;
    }
  }

  void pool(Index bank, int steps) {
    const Index U = job_.units;
    for (Index u = 0; u < U; ++u) {
      const Index unit = bank * U + u;
      const V* source[kSources];
      V weight[kSources];
      unroll<kSources>([&](auto k) COLA_LAMBDA {
        source[k()] = output(job_.sources[unit * kSources + k()]);
        weight[k()] = splat(job_.weights[unit * kSources + k()]);
      });
      // A unit is above its threshold where this is negative, so a shift gives -1 there and 0 elsewhere.
      const V threshold = splat(job_.thresholds[unit]);
      const auto headroom_at = [&](Index t) COLA_LAMBDA {
        V headroom = threshold;
        unroll<kSources>([&](auto k) COLA_LAMBDA { headroom -= weight[k()] * source[k()][t]; });
        return headroom;
      };
      V least = threshold;
      Ints count{}, rises{};
      Ints was_above = (Ints)headroom_at(0) >> 31;
      for (Index t = 1; t <= steps; ++t) {
        const V headroom = headroom_at(t);
        const Ints above = (Ints)headroom >> 31;
        count -= above;
        rises -= above & ~was_above;
        least = vmin(headroom, least);
        was_above = above;
      }
      V* pools = pools_ + bank * kPools * U + u;
      pools[kCount * U] += __builtin_convertvector(count, V);
      pools[kRises * U] += __builtin_convertvector(rises, V);
      pools[kMaximum * U] = vmax(pools[kMaximum * U], threshold - least);
    }
  }

  const Job& job_;
  const float* constants_;  // [banks, resonators, kLruNumbers]
  const Index state_size_, pools_size_;
  V *state_, *pools_, *inputs_, *outputs_;
  V sums_[kBlock][kMixtures];
};

const float* derived_constants(Workspace& space, const Job& job) {
  float* table = space.take<float>(job.banks * job.resonators * kLruNumbers);
  for (Index i = 0; i < job.banks * job.resonators; ++i) {
    double p[kLruNumbers] = {job.constants[2 * i], job.constants[2 * i + 1]};
    Lru::derive(p);
    std::copy(p, p + kLruNumbers, table + i * kLruNumbers);
  }
  return table;
}

void run_groups(const Job& job, const Runtime& runtime, Watch& watch) {
  const Index groups = ceil_div(job.rows, kRows);
  const double per_step = 10.0 * kRows * job.banks * (job.channels + job.resonators + job.units);
  const double operations = per_step * groups * job.steps;
  const Team team(runtime.team_size(operations / 1e7, groups), runtime, watch);
  Workspace space;
  const float* constants = derived_constants(space, job);
  Worker* workers = space.per_part(team.parts, [&](int) { return Worker(space, job, constants); });
  const auto work = [&](int part) {
    // Groups are dealt out in turn, since rows come sorted by length.
    for (Index group = part; group < groups; group += team.parts) {
      workers[part].run({group * kRows, std::min(job.rows, (group + 1) * kRows)}, watch, per_step);
    }
  };
  team.each(work, operations);
}

}  // namespace cola::COLA_ISA::pooled

template <>
void cola::pooled::run<cola::kIsa>(const Job& job, const Runtime& runtime, Watch& watch) {
  COLA_ISA::pooled::run_groups(job, runtime, watch);
}
