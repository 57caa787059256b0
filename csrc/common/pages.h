// Huge pages save page faults in a large block, and spread one that is much used evenly over the cache's sets.
#pragma once

#include <sys/mman.h>

#include "common/range.h"

namespace cola {

constexpr Index kHugePage = 1 << 21;

// For those that lie wholly within a block.
inline void ask_for_huge_pages(void* block, Index bytes) {
#ifdef MADV_HUGEPAGE
  const Index skipped = -reinterpret_cast<std::uintptr_t>(block) % kHugePage, pages = (bytes - skipped) / kHugePage;
  if (pages > 0) madvise(static_cast<char*>(block) + skipped, pages * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace cola
