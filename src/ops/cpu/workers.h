#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/integers.h"
#include "device/cpu/thread_pool.h"

namespace shunter::cpu {

/// One thread's working memory. It grows to the largest task that it has seen, then stops allocating.
class Scratch {
 public:
  static constexpr int64_t kLineFloats = 16;

  /// An uninitialised array of each size, aligned to a cache line. They replace those of the last call.
  template <typename... Sizes>
  std::array<float*, sizeof...(Sizes)> floats(Sizes... sizes) {
    const size_t needed = (round_up(sizes, kLineFloats) + ...) + kLineFloats;
    if (storage_.size() < needed) storage_.resize(needed);
    void* start = storage_.data();
    size_t space = needed * sizeof(float);
    auto* next = static_cast<float*>(std::align(kLineFloats * sizeof(float), 0, start, space));
    const auto take = [&](int64_t size) {
      float* const array = next;
      next += round_up(size, kLineFloats);
      return array;
    };
    return {take(sizes)...};
  }

 private:
  std::vector<float> storage_;
};

/// A stream's threads, each with its scratch.
class Workers {
 public:
  explicit Workers(ThreadPool& pool) : pool_(pool), scratch_(pool.size()) {}

  [[nodiscard]] int size() const { return pool_.size(); }

  /// Calls `task(index, scratch)` for each index below `count`.
  void for_each(int64_t count, const auto& task) {
    pool_.run(count, [&](int64_t index, int thread) { task(index, scratch_[thread]); });
  }

  /// The same for light work on rows of `width` elements, which is handed out several rows at a time.
  void for_rows(int64_t rows, int64_t width, const auto& task) {
    constexpr int64_t kElementsWorthSharing = 16384;
    const int64_t run = ceil_div(kElementsWorthSharing, std::max<int64_t>(width, 1));
    for_each(ceil_div(rows, run), [&](int64_t index, Scratch& scratch) {
      for (int64_t row = index * run; row < std::min(rows, (index + 1) * run); ++row) task(row, scratch);
    });
  }

 private:
  ThreadPool& pool_;
  std::vector<Scratch> scratch_;
};

}  // namespace shunter::cpu
