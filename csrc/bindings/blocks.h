// The memory of the tensors that the bindings make.
//
// malloc hands a large block back to the system, and a training loop would then fault in its pages anew at every call.
// On a virtual machine that can take longer than the call. So the last few large blocks are kept.
#pragma once

#include <atomic>
#include <cstdlib>
#include <new>

#include "common/pages.h"

namespace cola {

class Blocks {
 public:
  static void* take(Index bytes) {
    for (int n = 0; is_kept(bytes) && n < kSlots; ++n) {
      Index* block = slots_[n].exchange(nullptr);
      if (block && *block >= bytes && *block <= bytes + bytes / 4) return block + 1;
      if (block) std::free(slots_[n].exchange(block));
    }
    Index* block = static_cast<Index*>(std::malloc(sizeof(Index) + bytes));
    if (!block) throw std::bad_alloc();
    if (bytes >= kLeastKept) ask_for_huge_pages(block, bytes);
    *block = bytes;
    return block + 1;
  }

  // From any thread.
  static void give_back(void* memory) {
    Index* block = static_cast<Index*>(memory) - 1;
    if (!is_kept(*block)) return std::free(block);
    for (std::atomic<Index*>& slot : slots_) {
      if (Index* empty = nullptr; slot.compare_exchange_strong(empty, block)) return;
    }
    std::free(slots_[next_++ % kSlots].exchange(block));
  }

 private:
  static constexpr int kSlots = 4;
  static constexpr Index kLeastKept = 2 * kHugePage, kMostKept = 1 << 26;

  static bool is_kept(Index bytes) { return bytes >= kLeastKept && bytes <= kMostKept; }

  static inline std::atomic<Index*> slots_[kSlots];  // each block begins with its size
  static inline std::atomic<unsigned> next_{0};
};

}  // namespace cola
