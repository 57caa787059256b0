// Scratch memory for one call, and the matrices that live in it.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "common/pages.h"
#include "common/simd.h"

namespace cola::COLA_ISA {

template <class Real>
struct Matrix {
  Real* data = nullptr;
  Index stride = 0;  // from row to row, in elements

  Real* operator[](Index row) const { return data + row * stride; }
  Matrix from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

// Hands out uninitialised pieces that start on a cache line, and frees them all at once. A thread keeps its last
// block for its next call, since fresh pages would cost more than a short call does.
class Workspace {
 public:
  static constexpr Index kLine = 64;

  Workspace() : block_(std::move(kept())) {}

  ~Workspace() {
    if (!outgrown_.empty()) block_ = Block{nullptr, total_};  // next time, one block for all
    if (block_.size <= kMostKept) kept() = std::move(block_);
  }

  template <class Item>
  Item* take(Index count) {
    static_assert(std::is_trivially_destructible_v<Item>);
    const Index bytes = round_up(count * Index(sizeof(Item)), kLine);
    if (block_.memory && used_ + bytes > block_.size) outgrown_.push_back(std::move(block_));
    if (!block_.memory) {
      block_ = allocate(std::max({bytes, kSmallest, outgrown_.empty() ? block_.size : 0}));
      used_ = 0;
    }
    used_ += bytes, total_ += bytes;
    return reinterpret_cast<Item*>(block_.memory.get() + used_ - bytes);
  }

  // Builds make(part) for each part of a team. A gap goes between the parts' memory: the processor prefetches up to a
  // page ahead, and would take lines from under another thread.
  template <class Make>
  auto* per_part(int parts, Make make) {
    using Worker = decltype(make(0));
    static_assert(alignof(Worker) == kLine, "declare it alignas(64), so that no two share a cache line");
    Worker* workers = take<Worker>(parts);
    for (int part = 0; part < parts; ++part) {
      if (parts > 1) take<char>(8192);
      new (workers + part) Worker(make(part));
    }
    return workers;
  }

  // Rows are padded to whole vectors and to a multiple of 4. Long ones are an odd number of cache lines, so that the
  // rows of one column spread over all of the cache's sets.
  template <class Real>
  Matrix<Real> matrix(Index rows, Index columns) {
    constexpr Index line = kLine / sizeof(Real);
    Index stride = round_up(columns, std::max(kLanes<Real>, 4));
    if (stride % (2 * line) == 0) stride += line;
    return {take<Real>(rows * stride), stride};
  }

 private:
  static constexpr Index kSmallest = 1 << 18, kMostKept = 1 << 26;

  struct Free {
    void operator()(char* memory) const { std::free(memory); }
  };
  struct Block {
    std::unique_ptr<char, Free> memory;
    Index size;
  };

  static Block allocate(Index bytes) {
    const Index unit = bytes >= kHugePage / 4 ? kHugePage : kLine, size = round_up(bytes, unit);
    char* memory = static_cast<char*>(std::aligned_alloc(unit, size));
    if (!memory) throw std::bad_alloc();
    ask_for_huge_pages(memory, size);
    return {std::unique_ptr<char, Free>(memory), size};
  }

  static Block& kept() {
    static thread_local Block block{};
    return block;
  }

  Block block_;
  std::vector<Block> outgrown_;
  Index used_ = 0, total_ = 0;
};

}  // namespace cola::COLA_ISA
