#pragma once

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/routing.h"

// How a warp chooses a token's experts.
namespace shunter::cuda {

struct Load {
  unsigned long long* touched;
  unsigned long long* rows;

  static Load of(const ExpertLoad& load) {
    return {load.touched.data<unsigned long long>(), load.rows.data<unsigned long long>()};
  }

  // Whole warps call this.
  __device__ void add(int expert, int count) const {
    const int used = __popc(__ballot_sync(kAllLanes, count > 0));
    if (threadIdx.x % kWarp == 0 && touched != nullptr) atomicAdd(touched, used);
    if (count > 0 && rows != nullptr) atomicAdd(rows + expert, count);
  }
};

struct Routing {
  const float* logits;
  const int* positions;
  int tokens;
  int expert_count;
  int top_k;
  bool renormalize;
  int first_expert;
  int local_experts;
  Load load;
  Scoring scoring;
  const float* bias;  // Null for a softmax, and with a table.
  const int* table;
  const int* token_ids;
  int expert_groups;
  int kept_groups;
  float scale;

  static Routing of(const Route& op) {
    return {.logits = op.logits.data<float>(),
            .positions = op.positions.data<int>(),
            .tokens = extent(op.logits, 0),
            .expert_count = extent(op.logits, 1),
            .top_k = op.top_k(),
            .renormalize = op.renormalize,
            .first_expert = op.first_expert,
            .local_experts = op.local_count(),
            .load = Load::of(op.load),
            .scoring = op.rule.scoring,
            .bias = op.rule.bias.data<float>(),
            .table = op.rule.table.data<int>(),
            .token_ids = op.token_ids.data<int>(),
            .expert_groups = op.rule.groups,
            .kept_groups = op.rule.kept_groups,
            .scale = op.scale};
  }

  /// The expert's local index, or -1 if it is another rank's or is itself -1.
  __device__ int local(int expert) const {
    return expert >= first_expert && expert < first_expert + local_experts ? expert - first_expert : -1;
  }
};

/// Calls `visit.operator()<kExpertsPerLane>()`.
auto with_experts_per_lane(const Routing& routing, const auto& visit) {
  if (routing.expert_count <= 4 * kWarp) return visit.template operator()<4>();
  if (routing.expert_count <= 8 * kWarp) return visit.template operator()<8>();
  return visit.template operator()<kMaxExperts / kWarp>();
}

__device__ inline float sigmoid(float logit) { return __fdividef(1, 1 + __expf(-logit)); }

__device__ inline float sqrt_softplus(float logit) {
  const float x = __expf(-fabsf(logit));
  // The series keeps the digits of a small x, which 1 + x would lose.
  const float log1p = x < 0.0625F ? x * (1 - x * (0.5F - x * (1.0F / 3 - x * 0.25F))) : __logf(1 + x);
  float root;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(fmaxf(logit, 0) + log1p));
  return root;
}

/// The sum of the warp's best two scores, as a key. Each lane gives its own best two.
__device__ inline uint32_t sum_of_best_two(uint32_t first, uint32_t second) {
  const uint32_t best = __reduce_max_sync(kAllLanes, first);
  const bool gave_best = threadIdx.x % kWarp == __ffs(__ballot_sync(kAllLanes, first == best)) - 1;
  const uint32_t next = __reduce_max_sync(kAllLanes, gave_best ? second : first);
  return sort_key(from_sort_key(best) + from_sort_key(next));
}

/// Where groups are a warp wide, as DeepSeek's are, a lane has one key of each.
template <int kExpertsPerLane>
__device__ void drop_worst_warp_wide_groups(const Routing& a, uint32_t (&keys)[kExpertsPerLane]) {
  const int lane = threadIdx.x % kWarp;
  uint32_t sums[kExpertsPerLane];
  uint32_t my_sum = 0;  // Lane g has the score of group g.
#pragma unroll
  for (int group = 0; group < kExpertsPerLane; ++group) {
    const uint32_t sum = sum_of_best_two(keys[group], 0);
    sums[group] = group < a.expert_groups ? sum : 0;
    if (lane == group) my_sum = sums[group];
  }
  int ahead = 0;
#pragma unroll
  for (int group = 0; group < kExpertsPerLane; ++group)
    ahead += sums[group] > my_sum || (sums[group] == my_sum && group < lane);
  const unsigned kept = __ballot_sync(kAllLanes, ahead < a.kept_groups);
#pragma unroll
  for (int group = 0; group < kExpertsPerLane; ++group)
    keys[group] = (kept >> group & 1) != 0 ? keys[group] : 0;
}

template <int kExpertsPerLane>
__device__ void drop_worst_groups(const Routing& a, uint32_t (&keys)[kExpertsPerLane]) {
  if (a.expert_count == a.expert_groups * kWarp) return drop_worst_warp_wide_groups(a, keys);
  const int lane = threadIdx.x % kWarp;
  int groups[kExpertsPerLane];
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i)
    groups[i] = (i * kWarp + lane) / (a.expert_count / a.expert_groups);

  uint32_t my_sum = 0;  // Lane g has the score of group g.
#pragma unroll 1
  for (int group = 0; group < a.expert_groups; ++group) {
    uint32_t first = 0;
    uint32_t second = 0;
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      const uint32_t key = groups[i] == group ? keys[i] : 0;
      second = max(second, min(first, key));
      first = max(first, key);
    }
    const uint32_t sum = sum_of_best_two(first, second);
    if (lane == group) my_sum = sum;
  }

  int ahead = 0;
#pragma unroll 1
  for (int group = 0; group < a.expert_groups; ++group) {
    const uint32_t sum = __shfl_sync(kAllLanes, my_sum, group);
    ahead += sum > my_sum || (sum == my_sum && group < lane);
  }
  const unsigned kept = __ballot_sync(kAllLanes, ahead < a.kept_groups);
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) keys[i] = (kept >> groups[i] % kWarp & 1) != 0 ? keys[i] : 0;
}

/// A token's top-k selection, with choice j in lane j. Whole warps call its methods.
template <int kExpertsPerLane>
struct Choice {
  int expert = -1;
  uint32_t key = 0;
  float fault = 0;  // NaN if one of this lane's logits or biases is not finite.
  int repeats = 1;  // How often a table's row names this lane's expert.

  Choice() = default;

  __device__ Choice(const Routing& a, int token) {
    const int lane = threadIdx.x % kWarp;
    const float* logits = a.logits + token * a.expert_count + lane;
    uint32_t keys[kExpertsPerLane];  // A key is 0 if its expert cannot be chosen.
    float loaded[kExpertsPerLane];
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i)
      loaded[i] = i * kWarp + lane < a.expert_count ? __ldcg(logits + i * kWarp) : 0;
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      keys[i] = i * kWarp + lane < a.expert_count ? sort_key(loaded[i]) : 0;
      fault += nan_unless_finite(loaded[i]);
    }
    if (__builtin_expect(a.scoring != Scoring::kSoftmax, 0)) {
      if (a.table != nullptr) {
        look_up(a, token);
        return;
      }
      float biases[kExpertsPerLane];
#pragma unroll
      for (int i = 0; i < kExpertsPerLane; ++i) biases[i] = a.bias[min(i * kWarp + lane, a.expert_count - 1)];
      if (a.scoring == Scoring::kSigmoid) {
        for (float& logit : loaded) logit = sigmoid(logit);
      } else {
        for (float& logit : loaded) logit = sqrt_softplus(logit);
      }
#pragma unroll
      for (int i = 0; i < kExpertsPerLane; ++i) {
        const float score = loaded[i] + biases[i];
        keys[i] = keys[i] != 0 ? sort_key(score) : 0;
        fault += nan_unless_finite(score);
      }
      if (a.kept_groups < a.expert_groups) drop_worst_groups(a, keys);
    }

    int experts[kExpertsPerLane];
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) experts[i] = i * kWarp + lane;
#pragma unroll 1
    for (int choice = 0; choice < a.top_k; ++choice) {
      uint32_t best = 0;
      for (uint32_t one : keys) best = max(best, one);
      best = __reduce_max_sync(kAllLanes, best);
      int first = kMaxExperts;
#pragma unroll
      for (int i = kExpertsPerLane - 1; i >= 0; --i) first = keys[i] == best ? experts[i] : first;
      first = __reduce_min_sync(kAllLanes, first);
#pragma unroll
      for (int i = 0; i < kExpertsPerLane; ++i) keys[i] = experts[i] == first ? 0 : keys[i];
      if (lane == choice) {
        expert = first;
        key = best;
      }
    }
  }

  __device__ void look_up(const Routing& a, int token) {
    const int lane = threadIdx.x % kWarp;
    if (lane < a.top_k) expert = a.table[__ldcg(a.token_ids + token) * a.top_k + lane];
    const unsigned alike = __match_any_sync(kAllLanes, expert);
    repeats = __popc(alike);
    if (lane != __ffs(alike) - 1) expert = -1;
  }

  __device__ float weight(const Routing& a, int token) const {
    const int lane = threadIdx.x % kWarp;
    const float* logits = a.logits + token * a.expert_count;
    const float logit = lane < a.top_k ? from_sort_key(key) : -INFINITY;
    const float peak = __shfl_sync(kAllLanes, logit, 0);
    const bool is_softmax = a.scoring == Scoring::kSoftmax;
    float weight = is_softmax ? __expf(logit - peak) : 0;
    if (!is_softmax && expert >= 0) {
      const float own = logits[expert];
      weight = (a.scoring == Scoring::kSigmoid ? sigmoid(own) : sqrt_softplus(own)) * repeats;
    }
    float share = weight;
    if (!a.renormalize && !is_softmax) {
      share = 1.0F / kWarp;
    } else if (!a.renormalize) {
      share = 0;
#pragma unroll
      for (int i = lane; i < a.expert_count; i += kWarp) share += __expf(logits[i] - peak);
    }
    return __fdividef(weight, lanes_sum(share + fault) + kLeastRoutingTotal) * a.scale;
  }
};

}  // namespace shunter::cuda
