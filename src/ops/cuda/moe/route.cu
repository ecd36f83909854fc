// Top-k selection and the counting sort that groups rows by expert: one kernel at decode sizes, else two.

#include <algorithm>

#include "ops/cuda/moe/route.cuh"

namespace shunter::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxFusedTokens = 24;

struct Arguments : Routing {
  int* experts;
  float* weights;
  ExpertGroup* groups;
  int group_count;
  int* row_tokens;
  int* row_pairs;
};

// One warp takes a token.
template <int kExpertsPerLane>
__device__ void select_experts(const Arguments& a, int token) {
  const int lane = threadIdx.x % kWarp;
  const bool live = a.positions[token] >= 0;
  const Choice<kExpertsPerLane> choice(a, token);
  const float weight = choice.weight(a, token);
  if (lane >= a.top_k) return;
  a.experts[token * a.top_k + lane] = live ? choice.expert : -1;
  a.weights[token * a.top_k + lane] =
      live && (a.groups == nullptr || a.local(choice.expert) >= 0) ? weight : 0;
}

// Turns the counts into first rows, with a thread for each expert. Block 0 also writes the groups.
__device__ void lay_out_groups(const Arguments& a, int* counts) {
  __shared__ int2 of_warps[kMaxExperts / kWarp];  // Each warp's number of rows and of groups.
  const int expert = threadIdx.x;
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warps = ceil_div(a.local_experts, kWarp);
  const int count = warp < warps ? counts[expert] : 0;
  const int end = running_sum(count);
  const unsigned used = __ballot_sync(kAllLanes, count > 0);
  if (warp < warps && lane == kWarp - 1) of_warps[warp] = {end, __popc(used)};
  __syncthreads();
  if (warp >= warps) return;

  const int2 other = lane < warps ? of_warps[lane] : int2{};
  const int first_row = __reduce_add_sync(kAllLanes, lane < warp ? other.x : 0) + end - count;
  const int group =
      __reduce_add_sync(kAllLanes, lane < warp ? other.y : 0) + __popc(used & ((1U << lane) - 1));
  const int groups = __reduce_add_sync(kAllLanes, other.y);
  counts[expert] = first_row;
  if (blockIdx.x != 0) return;
  if (count > 0) a.groups[group] = {expert, first_row, count};
  if (expert >= groups && expert < a.group_count) a.groups[expert] = {};
  a.load.add(expert, count);
}

// Every block counts all pairs and places those of its own experts, so blocks never wait for each other.
__device__ void group_rows(const Arguments& a) {
  __shared__ int next_row[kMaxExperts];
  const int pairs = a.tokens * a.top_k;
  // At decode sizes a thread has one pair.
  const int only = threadIdx.x < pairs ? a.experts[threadIdx.x] : -1;
  const auto for_each_pair = [&](auto visit) {
    if (pairs <= blockDim.x) {
      if (a.local(only) >= 0) visit(threadIdx.x, a.local(only));
      return;
    }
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
  lay_out_groups(a, next_row);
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
__global__ void __launch_bounds__(kMaxThreads) route_top_k_kernel(Arguments a, bool also_group) {
  pdl_wait();
  const int warps = gridDim.x * blockDim.x / kWarp;
  for (int token = static_cast<int>(thread_in_grid() / kWarp); token < a.tokens; token += warps) {
    select_experts<kExpertsPerLane>(a, token);
  }
  if (!also_group) return;
  __syncthreads();
  group_rows(a);
}

__global__ void __launch_bounds__(kMaxThreads) route_sort_kernel(Arguments a) {
  pdl_wait();
  group_rows(a);
}

__global__ void list_groups_kernel(const int* counts, const int* starts, int experts, ExpertGroup* groups,
                                   Load load) {
  pdl_wait();
  const auto expert = static_cast<int>(thread_in_grid());
  const int count = expert < experts ? counts[expert] : 0;
  if (expert < experts) groups[expert] = {expert, starts[expert], count};
  load.add(expert, count);
}

}  // namespace

void list_groups(const Queue& queue, const ListGroups& op) {
  launch(queue, list_groups_kernel, grid_over(op.counts.size(0), kWarp), op.counts.data<int>(),
         op.starts.data<int>(), extent(op.counts, 0), op.groups.data<ExpertGroup>(), Load::of(op.load));
}

void route(const Queue& queue, const Route& op) {
  const Arguments a{Routing::of(op),
                    op.experts.data<int>(),
                    op.weights.data<float>(),
                    op.groups.data<ExpertGroup>(),
                    op.groups ? extent(op.groups, 0) : 0,
                    op.row_tokens.data<int>(),
                    op.row_pairs.data<int>()};
  const auto select = with_experts_per_lane(a, [&]<int kEach>() { return route_top_k_kernel<kEach>; });
  if (op.groups && a.tokens <= kMaxFusedTokens) {
    const int threads = std::clamp(a.tokens * kWarp, round_up(a.local_experts, kWarp), kMaxThreads);
    launch(queue, select, {.blocks = 1, .threads = dim3(threads)}, a, true);
  } else {
    launch(queue, select, grid_over(int64_t{a.tokens} * kWarp, 128), a, false);
    if (!op.groups) return;
    const int blocks = std::min({ceil_div(a.tokens * a.top_k, kMaxThreads), a.local_experts, queue.sm_count});
    launch(queue, route_sort_kernel, {.blocks = dim3(blocks), .threads = kMaxThreads}, a);
  }
}

}  // namespace shunter::cuda
