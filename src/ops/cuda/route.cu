// Top-k selection and the counting sort that groups rows by expert: one kernel at decode sizes, else two.

#include <algorithm>

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch.cuh"

namespace shunter::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMostFusedTokens = 24;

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

struct Arguments {
  const float* logits;
  const int* positions;
  int tokens;
  int expert_count;
  int top_k;
  bool renormalize;
  int* experts;
  float* weights;
  ExpertGroup* groups;
  int group_count;
  int* row_tokens;
  int* row_pairs;
  int first_expert;
  int local_experts;
  Load load;
  const float* bias;  // Null for a softmax.
  int expert_groups;
  int kept_groups;
  float scale;

  /// -1 for another rank's expert, and for none.
  __device__ int local(int expert) const {
    return expert >= first_expert && expert < first_expert + local_experts ? expert - first_expert : -1;
  }
};

__device__ float sigmoid(float logit) { return 1 / (1 + __expf(-logit)); }

template <int kExpertsPerLane>
__device__ void drop_worst_groups(const Arguments& a, uint32_t (&keys)[kExpertsPerLane]) {
  const int lane = threadIdx.x % kWarp;
  int groups[kExpertsPerLane];
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i)
    groups[i] = (i * kWarp + lane) / (a.expert_count / a.expert_groups);

  uint32_t my_sum = 0;  // Lane g has that of group g.
  for (int group = 0; group < a.expert_groups; ++group) {
    uint32_t first = 0;
    uint32_t second = 0;
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      const uint32_t key = groups[i] == group ? keys[i] : 0;
      second = max(second, min(first, key));
      first = max(first, key);
    }
    const uint32_t best = __reduce_max_sync(kAllLanes, first);
    const bool gave_best = lane == __ffs(__ballot_sync(kAllLanes, first == best)) - 1;
    const uint32_t next = __reduce_max_sync(kAllLanes, gave_best ? second : first);
    if (lane == group) my_sum = sort_key(from_sort_key(best) + from_sort_key(next));
  }

  int ahead = 0;
  for (int group = 0; group < a.expert_groups; ++group) {
    const uint32_t sum = __shfl_sync(kAllLanes, my_sum, group);
    ahead += sum > my_sum || (sum == my_sum && group < lane);
  }
  const unsigned kept = __ballot_sync(kAllLanes, ahead < a.kept_groups);
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) keys[i] = (kept >> groups[i] % kWarp & 1) != 0 ? keys[i] : 0;
}

// One warp a token. Lane j ends up with choice j.
template <int kExpertsPerLane>
__device__ void select_experts(const Arguments& a, int token) {
  const int lane = threadIdx.x % kWarp;
  const bool live = a.positions[token] >= 0;
  float logits[kExpertsPerLane];
  uint32_t keys[kExpertsPerLane];  // 0 once taken
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    const int expert = i * kWarp + lane;
    logits[i] = expert < a.expert_count ? a.logits[int64_t{token} * a.expert_count + expert] : -INFINITY;
    keys[i] = expert < a.expert_count ? sort_key(logits[i]) : 0;
  }
  if (a.bias != nullptr) {
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      if (keys[i] != 0) keys[i] = sort_key(sigmoid(logits[i]) + a.bias[i * kWarp + lane]);
    }
    if (a.kept_groups < a.expert_groups) drop_worst_groups(a, keys);
  }

  int my_expert = -1;
  float my_logit = -INFINITY;
  for (int choice = 0; choice < a.top_k; ++choice) {
    uint32_t best = 0;
    for (uint32_t key : keys) best = max(best, key);
    best = __reduce_max_sync(kAllLanes, best);
    int expert = kMaxExperts;
#pragma unroll
    for (int i = kExpertsPerLane - 1; i >= 0; --i) expert = keys[i] == best ? i * kWarp + lane : expert;
    expert = __reduce_min_sync(kAllLanes, expert);
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) keys[i] = i * kWarp + lane == expert ? 0 : keys[i];
    if (lane == choice) {
      my_expert = expert;
      my_logit = from_sort_key(best);
    }
  }

  const float peak = __shfl_sync(kAllLanes, my_logit, 0);
  float weight = __expf(my_logit - peak);
  if (a.bias != nullptr && lane < a.top_k)
    weight = sigmoid(a.logits[int64_t{token} * a.expert_count + my_expert]);
  float share = weight;
  if (!a.renormalize && a.bias != nullptr) {
    share = 1.0F / kWarp;
  } else if (!a.renormalize) {
    share = 0;
    for (float logit : logits) share += __expf(logit - peak);
  }
  const float total = lanes_sum(share) + kLeastRoutingTotal;
  if (lane < a.top_k) {
    a.experts[token * a.top_k + lane] = live ? my_expert : -1;
    a.weights[token * a.top_k + lane] =
        live && (a.groups == nullptr || a.local(my_expert) >= 0) ? weight / total * a.scale : 0;
  }
}

// One warp turns the counts into first rows. In block 0 it also writes the groups.
__device__ void lay_out_groups(const Arguments& a, int* counts) {
  const int lane = threadIdx.x;
  int rows = 0;
  int groups = 0;
  for (int expert = lane; expert < round_up(a.local_experts, kWarp); expert += kWarp) {
    const int count = counts[expert];
    const int end = rows + running_sum(count);
    const unsigned used = __ballot_sync(kAllLanes, count > 0);
    counts[expert] = end - count;
    if (count > 0 && blockIdx.x == 0) {
      a.groups[groups + __popc(used & ((1U << lane) - 1))] = {expert, end - count, count};
    }
    if (blockIdx.x == 0) a.load.add(expert, count);
    rows = __shfl_sync(kAllLanes, end, kWarp - 1);
    groups += __popc(used);
  }
  if (blockIdx.x != 0) return;
  for (int group = groups + lane; group < a.group_count; group += kWarp) a.groups[group] = {};
}

// Every block counts all pairs and places those of its own experts, so blocks never wait for each other.
__device__ void group_rows(const Arguments& a) {
  __shared__ int next_row[kMaxExperts];
  const int pairs = a.tokens * a.top_k;
  const auto for_each_pair = [&](auto visit) {
    constexpr int kInFlight = 8;
    for (int first = threadIdx.x; first < pairs; first += kInFlight * blockDim.x) {
      int experts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int pair = first + i * blockDim.x;
        experts[i] = pair < pairs ? a.experts[pair] : -1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (a.local(experts[i]) >= 0) visit(first + i * blockDim.x, a.local(experts[i]));
      }
    }
  };

  for (int expert = threadIdx.x; expert < kMaxExperts; expert += blockDim.x) next_row[expert] = 0;
  __syncthreads();
  for_each_pair([&](int /*pair*/, int expert) { atomicAdd(&next_row[expert], 1); });
  __syncthreads();
  if (threadIdx.x < kWarp) lay_out_groups(a, next_row);
  __syncthreads();
  const int share = ceil_div(a.local_experts, static_cast<int>(gridDim.x));
  const int first_expert = blockIdx.x * share;
  for_each_pair([&](int pair, int expert) {
    if (expert < first_expert || expert >= first_expert + share) return;
    const int row = atomicAdd(&next_row[expert], 1);
    a.row_pairs[row] = pair;
    a.row_tokens[row] = pair / a.top_k;
  });
}

template <int kExpertsPerLane>
__global__ void __launch_bounds__(kMaxThreads) select_kernel(Arguments a, bool also_group) {
  await_inputs();
  const int warps = gridDim.x * blockDim.x / kWarp;
  for (int token = static_cast<int>(thread_in_grid() / kWarp); token < a.tokens; token += warps) {
    select_experts<kExpertsPerLane>(a, token);
  }
  if (also_group) group_rows(a);
}

__global__ void __launch_bounds__(kMaxThreads) group_kernel(Arguments a) {
  await_inputs();
  group_rows(a);
}

__global__ void list_kernel(const int* counts, const int* starts, int experts, ExpertGroup* groups,
                            Load load) {
  await_inputs();
  const auto expert = static_cast<int>(thread_in_grid());
  const int count = expert < experts ? counts[expert] : 0;
  if (expert < experts) groups[expert] = {expert, starts[expert], count};
  load.add(expert, count);
}

}  // namespace

void list_groups(const Queue& queue, const ListGroups& op) {
  launch(queue, list_kernel, grid_over(op.counts.size(0), kWarp), op.counts.data<int>(),
         op.starts.data<int>(), extent(op.counts, 0), op.groups.data<ExpertGroup>(), Load::of(op.load));
}

void route(const Queue& queue, const Route& op) {
  const Arguments a{.logits = op.logits.data<float>(),
                    .positions = op.positions.data<int>(),
                    .tokens = extent(op.logits, 0),
                    .expert_count = extent(op.logits, 1),
                    .top_k = extent(op.experts, 1),
                    .renormalize = op.renormalize,
                    .experts = op.experts.data<int>(),
                    .weights = op.weights.data<float>(),
                    .groups = op.groups.data<ExpertGroup>(),
                    .group_count = op.groups ? extent(op.groups, 0) : 0,
                    .row_tokens = op.row_tokens.data<int>(),
                    .row_pairs = op.row_pairs.data<int>(),
                    .first_expert = op.first_expert,
                    .local_experts = op.local_count(),
                    .load = Load::of(op.load),
                    .bias = op.sigmoid.bias.data<float>(),
                    .expert_groups = op.sigmoid.groups,
                    .kept_groups = op.sigmoid.kept_groups,
                    .scale = op.scale};
  const auto select = a.expert_count <= 4 * kWarp   ? select_kernel<4>
                      : a.expert_count <= 8 * kWarp ? select_kernel<8>
                                                    : select_kernel<kMaxExperts / kWarp>;
  if (op.groups && a.tokens <= kMostFusedTokens) {
    const int threads = std::clamp(a.tokens * kWarp, 128, kMaxThreads);
    launch(queue, select, {.blocks = 1, .threads = dim3(threads)}, a, true);
  } else {
    launch(queue, select, grid_over(int64_t{a.tokens} * kWarp, 128), a, false);
    if (!op.groups) return;
    const int blocks = std::min({ceil_div(a.tokens * a.top_k, kMaxThreads), a.local_experts, queue.sm_count});
    launch(queue, group_kernel, {.blocks = dim3(blocks), .threads = kMaxThreads}, a);
  }
}

}  // namespace shunter::cuda
