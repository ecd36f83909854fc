// Top-k selection and the counting sort that groups rows by expert. A few tokens need one kernel. More
// need two if one block can sort their (token, choice) pairs, and otherwise three.

#include <algorithm>

#include "ops/cuda/moe/route.cuh"

namespace shunter::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxFusedTokens = 24;
constexpr int kBlockTokens = 4;  // Those of a block that only selects.
constexpr int kPairsEach = kPairsPerCount / kMaxThreads;

struct Arguments : Routing {
  int* experts;
  float* weights;
  int choices;  // A token's top k, and then the shared expert if there is one.
  ExpertGroup* groups;
  int group_count;
  int* row_tokens;
  int* row_pairs;
  int* counts;  // [blocks of the sort, group_experts()]
  const Bf16* input;
  const float* shared_gate;
  int hidden;

  __host__ __device__ int group_experts() const { return local_experts + choices - top_k; }
  /// The expert as groups number it, or -1.
  __device__ int group_expert(int expert) const {
    return expert == expert_count ? local_experts : local(expert);
  }
};

// One warp takes a token, here and in the next function.
__device__ float shared_weight(const Arguments& a, int token) {
  if (a.shared_gate == nullptr) return 1;
  float product = 0;
#pragma unroll 4
  for (int column = threadIdx.x % kWarp * Float8::kSize; column < a.hidden; column += kWarp * Float8::kSize) {
    const Float8 inputs =
        unpack(__ldcg(reinterpret_cast<const uint4*>(a.input + int64_t{token} * a.hidden + column)));
    const Float8 gates = load8(a.shared_gate + column);
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) product += inputs.at[i] * gates.at[i];
  }
  return sigmoid(lanes_sum(product));
}

template <int kExpertsPerLane>
__device__ void select_experts(const Arguments& a, int token, float of_shared) {
  const int lane = threadIdx.x % kWarp;
  const int first = token * a.choices;
  const bool live = a.positions[token] >= 0;
  const Choice<kExpertsPerLane> choice(a, token);
  const float weight = choice.weight(a, token);
  if (lane >= a.top_k) return;
  a.experts[first + lane] = live ? choice.expert : -1;
  a.weights[first + lane] = live && (a.groups == nullptr || a.local(choice.expert) >= 0) ? weight : 0;
  if (lane != 0 || a.choices == a.top_k) return;
  a.experts[first + a.top_k] = live ? a.expert_count : -1;
  a.weights[first + a.top_k] = live ? of_shared : 0;
}

/// A thread's share of its block's pairs.
struct Pairs {
  int experts[kPairsEach];  // As groups number them.
  int ranks[kPairsEach];    // Each one's place among the block's pairs of that expert.

  __device__ static int index(int i) { return blockIdx.x * kPairsPerCount + i * blockDim.x + threadIdx.x; }

  /// The whole block calls it, and gets its number of pairs for each expert in `counts`.
  __device__ Pairs(const Arguments& a, int* counts) {
#pragma unroll
    for (int i = 0; i < kPairsEach; ++i)
      experts[i] = index(i) < a.tokens * a.choices ? a.experts[index(i)] : -1;
    if (threadIdx.x < a.group_experts()) counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPairsEach; ++i) {
      experts[i] = a.group_expert(experts[i]);
      if (experts[i] >= 0) ranks[i] = atomicAdd(&counts[experts[i]], 1);
    }
    __syncthreads();
  }
};

/// A number of rows: in all, and among the block's own pairs.
struct Rows {
  int all;
  int own;
};

// A thread takes each expert, and gets the rows of the experts before it. Block 0 also writes the groups.
__device__ Rows lay_out_groups(const Arguments& a, Rows count) {
  __shared__ int3 of_warps[kMaxExperts / kWarp];  // Each warp's two numbers of rows, and its groups.
  const int expert = threadIdx.x;
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warps = ceil_div(a.group_experts(), kWarp);
  const Rows end{running_sum(count.all), running_sum(count.own)};
  const unsigned used = __ballot_sync(kAllLanes, count.all > 0);
  if (warp < warps && lane == kWarp - 1) of_warps[warp] = {end.all, end.own, __popc(used)};
  __syncthreads();
  if (warp >= warps) return {};

  const int3 other = lane < warps ? of_warps[lane] : int3{};
  const auto before_warp = [&](int of_warp) {
    return __reduce_add_sync(kAllLanes, lane < warp ? of_warp : 0);
  };
  const Rows first{before_warp(other.x) + end.all - count.all, before_warp(other.y) + end.own - count.own};
  if (blockIdx.x != 0) return first;
  const int group = before_warp(other.z) + __popc(used & ((1U << lane) - 1));
  const int groups = __reduce_add_sync(kAllLanes, other.z);
  if (count.all > 0) a.groups[group] = {expert, first.all, count.all};
  if (expert >= groups && expert < a.group_count) a.groups[expert] = {};
  a.load.add(expert, expert < a.local_experts ? count.all : 0);
  return first;
}

// Within a group, a block's rows follow those of the blocks before it. Scattered stores take an SM two cycles
// each, so a block that has many pairs first sorts them in shared memory.
template <bool kSortsFirst>
__device__ void group_rows(const Arguments& a) {
  __shared__ int counts[kMaxExperts];
  __shared__ Rows firsts[kMaxExperts];  // Each expert's first row from this block, and its place in `sorted`.
  const Pairs pairs(a, counts);
  const bool has_expert = threadIdx.x < a.group_experts();
  const int own = has_expert ? counts[threadIdx.x] : 0;
  int all = gridDim.x == 1 ? own : 0;
  int before = 0;
  if (kSortsFirst && has_expert && gridDim.x > 1) {
#pragma unroll 8
    for (int block = 0; block < gridDim.x; ++block) {
      const int of_block = a.counts[block * a.group_experts() + threadIdx.x];
      all += of_block;
      before += block < blockIdx.x ? of_block : 0;
    }
  }
  const Rows first = lay_out_groups(a, {all, kSortsFirst ? own : 0});
  if (has_expert) firsts[threadIdx.x] = {first.all + before, first.own};
  __syncthreads();

  const auto store = [&](int row, unsigned pair) {
    a.row_pairs[row] = pair;
    a.row_tokens[row] = pair / a.choices;
  };
  if constexpr (kSortsFirst) {
    __shared__ int2 sorted[kPairsPerCount];  // Rows and their pairs.
#pragma unroll
    for (int i = 0; i < kPairsEach; ++i) {
      if (pairs.experts[i] < 0) continue;
      const Rows at = firsts[pairs.experts[i]];
      sorted[at.own + pairs.ranks[i]] = {at.all + pairs.ranks[i], Pairs::index(i)};
    }
    __syncthreads();
    const int last = a.group_experts() - 1;
    for (int i = threadIdx.x; i < firsts[last].own + counts[last]; i += blockDim.x)
      store(sorted[i].x, sorted[i].y);
  } else {
#pragma unroll
    for (int i = 0; i < kPairsEach; ++i) {
      if (pairs.experts[i] >= 0) store(firsts[pairs.experts[i]].all + pairs.ranks[i], Pairs::index(i));
    }
  }
}

template <int kExpertsPerLane>
__global__ void __launch_bounds__(kMaxThreads) route_top_k_kernel(Arguments a, bool also_group) {
  const int warp = threadIdx.x / kWarp;
  const int token = also_group || warp < kBlockTokens ? blockIdx.x * kBlockTokens + warp : a.tokens;
  if (a.bias != nullptr && threadIdx.x * Float8::kSize < a.expert_count)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(a.bias + threadIdx.x * Float8::kSize));
  const float of_shared = token < a.tokens ? shared_weight(a, token) : 0;  // The router waited for its input.
  pdl_wait();
  if (token < a.tokens) select_experts<kExpertsPerLane>(a, token, of_shared);
  if (!also_group) return;
  __syncthreads();
  group_rows<false>(a);
}

__global__ void __launch_bounds__(kMaxThreads) route_count_kernel(Arguments a) {
  __shared__ int counts[kMaxExperts];
  pdl_wait();
  const Pairs pairs(a, counts);
  if (threadIdx.x < a.group_experts())
    a.counts[blockIdx.x * a.group_experts() + threadIdx.x] = counts[threadIdx.x];
}

__global__ void __launch_bounds__(kMaxThreads) route_sort_kernel(Arguments a) {
  pdl_wait();
  group_rows<true>(a);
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
                    extent(op.experts, 1),
                    op.groups.data<ExpertGroup>(),
                    op.groups ? extent(op.groups, 0) : 0,
                    op.row_tokens.data<int>(),
                    op.row_pairs.data<int>(),
                    op.counts.data<int>(),
                    op.shared.input.data<Bf16>(),
                    op.shared.gate.data<float>(),
                    op.shared.input ? extent(op.shared.input, 1) : 0};
  require(a.group_experts() <= kMaxExperts, "cannot group rows for ", a.group_experts(), " experts");
  const auto select = with_experts_per_lane(a, [&]<int kEach>() { return route_top_k_kernel<kEach>; });
  const auto threads_for = [&](int wanted) {
    return dim3(std::clamp(round_up(wanted, kWarp), round_up(a.group_experts(), kWarp), kMaxThreads));
  };
  if (op.groups && a.tokens <= kMaxFusedTokens) {
    return launch(queue, select, {.blocks = 1, .threads = threads_for(a.tokens * kWarp)}, a, true);
  }
  // A few small blocks would all start on the SMs that the router leaves free. Idle warps spread them out.
  const int blocks = ceil_div(a.tokens, kBlockTokens);
  const bool spreads = blocks > 8 && blocks <= 2 * queue.sm_count;
  launch(queue, select, {.blocks = dim3(blocks), .threads = dim3(spreads ? 512 : kBlockTokens * kWarp)}, a,
         false);
  if (!op.groups) return;
  const int pairs = a.tokens * a.choices;
  // With a middling carveout, the SM would admit the experts' first GEMM but not the second beside it.
  const Grid grid{
      .blocks = dim3(ceil_div(pairs, kPairsPerCount)), .threads = threads_for(pairs), .max_carveout = true};
  if (grid.blocks.x > 1) launch(queue, route_count_kernel, grid, a);
  launch(queue, route_sort_kernel, grid, a);
}

}  // namespace shunter::cuda
