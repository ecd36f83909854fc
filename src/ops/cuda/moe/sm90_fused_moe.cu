// The fused MoE for up to four tokens, in two kernels. Every block routes for itself, which is quicker than
// waiting for another's result.
//
// The first kernel reads each chosen expert's gate and up once, and multiplies by the routing weight. The
// second is then one GEMV a token, whose K runs through all of that token's experts. It needs only the logits
// to know its weights, so they load during the first.

#include "ops/cuda/gemm/sm90/sm90_gemv_inputs.cuh"
#include "ops/cuda/gemm/sm90/sm90_gemv_weights.cuh"
#include "ops/cuda/moe/route.cuh"

namespace shunter::cuda {
namespace {

using namespace gemv;

struct Common {
  Routing routing;
  int choices;  // A token's top k, plus one if there is a shared expert.
  Bf16* inner;  // [tokens, choices, width]. A token's rows are in order of `Pick::place`.
  int width;
  volatile int* abort_flag;
  Layout layout;
};

struct GateUpArguments : Common {
  Weights weights[2][2];  // [routed, shared][gate, up]
  InputRows input;
  const float* shared_gate;
  FastDivisor by_tiles_of_expert;
  FastDivisor by_blocks;
};

struct DownArguments : Common {
  Weights weights[2];  // [routed, shared]
  FastDivisor by_steps_of_expert;
  int block_tiles;
  epilogue::Output out;
};

/// One of a token's experts, held by one lane. The shared expert is numbered after the last local one.
template <int kExpertsPerLane>
struct Pick {
  Choice<kExpertsPerLane> choice;
  int expert = -1;  // It stays -1 for another rank's expert, and for padding.
  int place = 0;    // The index among the token's picks that are not -1.
  int count = 0;    // The number of such picks.

  Pick() = default;
  __device__ Pick(const Common& a, int token) {
    const Routing& r = a.routing;
    const int lane = threadIdx.x % kWarp;
    const bool live = __ldcg(r.positions + token) >= 0;
    choice = {r, token};
    if (live && lane < a.choices) expert = lane == r.top_k ? r.local_experts : r.local(choice.expert);
    const unsigned picked = __ballot_sync(kAllLanes, expert >= 0);
    place = __popc(picked & ((1U << lane) - 1));
    count = __popc(picked);
  }
};

/// The distinct experts that any token picked, in shared memory.
class Slots {
 public:
  static constexpr uint8_t kNone = UINT8_MAX;

  __device__ void clear() {
    static_assert(offsetof(Slots, experts_) <= kThreads * sizeof(uint32_t));
    if (threadIdx.x < offsetof(Slots, experts_) / sizeof(uint32_t))
      reinterpret_cast<uint32_t*>(this)[threadIdx.x] = UINT32_MAX;
    __syncthreads();
  }

  /// Each token's warp calls it. They take turns, so every block numbers the slots alike.
  __device__ void add(int token, int expert, int place) {
    const int lane = threadIdx.x % kWarp;
    const int count = token > 0 ? count_ : 0;
    int slot = expert < 0 ? 0 : token > 0 ? slots_[expert] : kNone;
    const unsigned fresh = __ballot_sync(kAllLanes, slot == kNone);
    if (slot == kNone) {
      slots_[expert] = slot = count + __popc(fresh & ((1U << lane) - 1));
      experts_[slot] = expert;
    }
    if (expert >= 0) places_[slot][token] = place;
    __syncwarp();
    if (lane == 0) count_ = count + __popc(fresh);
  }

  // These are valid once the block has synchronised.
  __device__ int count() const { return count_; }
  __device__ int expert(int slot) const { return experts_[slot]; }
  /// The token's `Pick::place` for the slot's expert, or kNone if it did not pick it.
  __device__ int place(int slot, int token) const { return places_[slot][token]; }

  /// Adds to the expert load. Whole warps call it, with a thread for each slot.
  __device__ void report(const Routing& routing) const {
    const int slot = threadIdx.x;
    const bool is_routed = slot < count() && expert(slot) != routing.local_experts;
    int rows = 0;
    for (int token = 0; is_routed && token < routing.tokens; ++token) rows += place(slot, token) != kNone;
    routing.load.add(is_routed ? expert(slot) : 0, rows);
  }

  static constexpr int kCapacity = kMaxGemvTokens * kMaxTopK;

 private:
  uint8_t places_[kCapacity][kMaxGemvTokens];
  uint8_t slots_[kMaxExperts + 4];
  int16_t experts_[kCapacity];
  int count_;
};

// Tiles of gate and of up alternate.
template <bool kFp8, int kExpertsPerLane>
__global__ void __launch_bounds__(kThreads, 2)
    sm90_fused_moe_gate_up_kernel(const __grid_constant__ GateUpArguments a) {
  __shared__ Slots slots;
  __shared__ float router_weights[kMaxGemvTokens][kMaxTopK];
  const Layout& layout = a.layout;
  prefetch_arguments(a);
  if (threadIdx.x < 4) a.weights[threadIdx.x / 2][threadIdx.x % 2].prefetch_map();
  WarpPipelines::init(kFp8);
  NormedInput<kFp8, true> input(a.input, a.shared_gate);
  slots.clear();
  pdl_wait();

  // The last warps route, since a short input is staged by the first ones alone.
  const int token = kWarps - 1 - uniform(threadIdx.x / kWarp);
  Pick<kExpertsPerLane> pick;
  if (token < layout.tokens) pick = {a, token};
  if (token == 0) slots.add(0, pick.expert, pick.place);
  input.stage(layout, layout.tokens);
  __syncthreads();
#pragma unroll 1
  for (int turn = 1; turn < layout.tokens; ++turn) {
    if (token == turn) slots.add(token, pick.expert, pick.place);
    __syncthreads();
  }

  const int tiles_of_expert = 2 * a.width / kTileRows;
  const auto piece_at = [&](int tile, int step) {
    const int slot = a.by_tiles_of_expert.divide(tile);
    const int expert = uniform(slots.expert(slot));
    const bool is_shared = expert == a.routing.local_experts;
    return Piece{a.weights[is_shared][tile & 1], is_shared ? 0 : expert,
                 static_cast<uint32_t>(tile - slot * tiles_of_expert) / 2, step};
  };
  const int pairs = uniform(slots.count()) * (tiles_of_expert >> 1);
  const Tiles tiles{2 * a.by_blocks.divide(pairs * blockIdx.x),
                    2 * a.by_blocks.divide(pairs * (blockIdx.x + 1)), a.weights[0][0].steps};
  WeightStream<kFp8, kMaxGemvTokens, decltype(piece_at)> stream(layout, tiles, piece_at, a.abort_flag);

  if (token < layout.tokens) {
    const float routed = pick.choice.weight(a.routing, token);
    const float shared =
        a.shared_gate == nullptr ? 1 : sigmoid(input.gate_logit(token) * input.factor(token));
    if (pick.expert >= 0)
      router_weights[token][pick.place] = pick.expert == a.routing.local_experts ? shared : routed;
  }
  if (blockIdx.x == 0 && threadIdx.x < Slots::kCapacity) slots.report(a.routing);

  stream.run([&](const Sum& sum) {
    const epilogue::Channel channel{input.factor(sum.token)};
    const float up = __shfl_xor_sync(kAllLanes, sum.value, kTileRows);
    if (!sum.exists || sum.tile % 2 != 0) return;
    const int slot = a.by_tiles_of_expert.divide(sum.tile);
    const int place = slots.place(slot, sum.token);
    if (place == Slots::kNone) return;
    const int column = (sum.tile - slot * tiles_of_expert) * (kTileRows / 2) + sum.row;
    const float result =
        router_weights[sum.token][place] * epilogue::activate(channel(sum.value), channel(up));
    epilogue::Output{a.inner}.store((sum.token * a.choices + place) * a.width + column, result);
  });
}

// Blocks: x over tiles, y over tokens. The first kernel triggers this one only once the logits are ready.
template <bool kFp8, int kExpertsPerLane>
__global__ void __launch_bounds__(kThreads, 2)
    sm90_fused_moe_down_kernel(const __grid_constant__ DownArguments a) {
  __shared__ int experts[kMaxTopK];
  __shared__ int count;
  const int token = blockIdx.y;
  pdl_trigger();
  // While the first kernel streams, every miss takes microseconds, so the routing warp waits for no other.
  if (uniform(threadIdx.x / kWarp) == 1) {
    const Pick<kExpertsPerLane> pick(a, token);
    if (pick.expert >= 0) experts[pick.place] = pick.expert;
    if (threadIdx.x % kWarp == 0) count = pick.count;
  } else {
    prefetch_arguments(a);
    if (threadIdx.x < 2) a.weights[threadIdx.x].prefetch_map();
  }
  WarpPipelines::init(kFp8);
  __syncthreads();

  const int steps_of_expert = a.weights[0].steps;
  const auto piece_at = [&](uint32_t tile, int step) {
    const int place = a.by_steps_of_expert.divide(step);
    const int expert = uniform(experts[place]);
    const bool is_shared = expert == a.routing.local_experts;
    return Piece{a.weights[is_shared], is_shared ? 0 : expert, tile, step - place * steps_of_expert};
  };
  const int first = blockIdx.x * a.block_tiles;
  const int picked = uniform(count);
  const Tiles tiles{first, min(first + a.block_tiles, ceil_div(a.out.width, kTileRows)),
                    picked * steps_of_expert};
  WeightStream<kFp8, 1, decltype(piece_at)> stream(a.layout, tiles, piece_at, a.abort_flag);
  pdl_wait();
  stage_input<kFp8>(a.layout, a.inner + token * a.choices * a.width, 1, picked * a.width,
                    [&] { stream.await_full_ring(); });
  stream.run([&](const Sum& sum) { sum.store(a.out, token); });
}

template <int kExpertsPerLane>
void launch_gate_up(const Queue& queue, const FusedMoe& op, const Common& common) {
  const GateUpArguments a{common,
                          {{Weights::of(op.experts.gate), Weights::of(op.experts.up)},
                           {Weights::of(op.shared.gate), Weights::of(op.shared.up)}},
                          InputRows::of(op.input),
                          op.shared_gate.data<float>(),
                          FastDivisor(2 * common.width / kTileRows),
                          FastDivisor(queue.sm_count)};
  const int tiles = 2 * ceil_div(extent(op.inner, 0) * common.width / kTileRows, queue.sm_count);
  launch_blocks(queue,
                op.experts.gate.scales ? sm90_fused_moe_gate_up_kernel<true, kExpertsPerLane>
                                       : sm90_fused_moe_gate_up_kernel<false, kExpertsPerLane>,
                queue.sm_count, {common.routing.tokens, a.weights[0][0].steps, tiles, kLargeBlockBytes}, a);
}

template <int kExpertsPerLane>
void launch_down(const Queue& queue, const FusedMoe& op, const Common& common) {
  const Weights routed = Weights::of(op.experts.down);
  const int tokens = common.routing.tokens;
  const int all_tiles = ceil_div(routed.rows, kTileRows);
  const int tiles = ceil_div(all_tiles, std::max(queue.sm_count / tokens, 1));
  launch_blocks(queue,
                op.experts.down.scales ? sm90_fused_moe_down_kernel<true, kExpertsPerLane>
                                       : sm90_fused_moe_down_kernel<false, kExpertsPerLane>,
                dim3(ceil_div(all_tiles, tiles), tokens),
                {1, common.choices * routed.steps, tiles, kSmallBlockBytes},
                {common,
                 {routed, Weights::of(op.shared.down)},
                 FastDivisor(routed.steps),
                 tiles,
                 epilogue::Output::of(op.out)});
}

}  // namespace

void fused_moe(const Queue& queue, const FusedMoe& op) {
  const Common common{.routing = Routing::of(op.route),
                      .choices = extent(op.inner, 0) / extent(op.input.rows, 0),
                      .inner = op.inner.data<Bf16>(),
                      .width = extent(op.inner, 1),
                      .abort_flag = queue.abort_flag};
  with_experts_per_lane(common.routing, [&]<int kEach>() {
    launch_gate_up<kEach>(queue, op, common);
    launch_down<kEach>(queue, op, common);
  });
}

}  // namespace shunter::cuda
