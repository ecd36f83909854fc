#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>

namespace shunter::cpu {

inline constexpr float kImpossible = -std::numeric_limits<float>::infinity();

/// A score that can be ordered and subtracted from: NaN ranks last, and +infinity becomes finite.
inline float orderable(float score) {
  return score > kImpossible ? std::min(score, std::numeric_limits<float>::max()) : kImpossible;
}

/// Fills `best` with the ids of the highest scores: best first, and the lowest id among equals.
/// `best` must be no longer than `scores`.
inline void rank_best(std::span<const float> scores, std::span<int32_t> best) {
  if (best.empty()) return;
  for (size_t id = 0; id < scores.size(); ++id) {
    if (id >= best.size() && scores[id] <= scores[best.back()]) continue;
    size_t place = std::min(id, best.size() - 1);
    for (; place > 0 && scores[id] > scores[best[place - 1]]; --place) best[place] = best[place - 1];
    best[place] = static_cast<int32_t>(id);
  }
}

}  // namespace shunter::cpu
