// The scan engine's way in for an online net.
#pragma once

#include "online/job.h"

namespace cola {

// As run_online, for a job with targets whose rule is "bptt" or "eprop".
template <Isa>
void run_window(const Job& job, const Runtime& runtime, Watch& watch, Fault* faults);

}  // namespace cola
