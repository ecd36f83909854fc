// The fused MoE for up to four tokens, in two launches. Every block routes for itself, which is quicker than
// waiting for another's result.
//
// The first launch reads each chosen expert's gate and up once, and multiplies by the routing weight. The
// second is then one GEMV a token, whose K runs through all of that token's experts. It needs only the logits
// to know its weights, so they load during the first.
//
// While weights stream, every miss of the instruction cache takes microseconds. Dequantising takes many
// instructions, so with microscaled weights both launches run one kernel, and the second finds it cached.
//
// A shared expert in another format has two launches of its own. Its gate and up need no routing, so they go
// first, and keep memory busy while the first launch routes beside them. Its down goes last.

#include "ops/cuda/gemm/sm90/sm90_gated_gemv.h"
#include "ops/cuda/gemm/sm90/sm90_gemv_inputs.cuh"
#include "ops/cuda/gemm/sm90/sm90_gemv_weights.cuh"
#include "ops/cuda/moe/route.cuh"

namespace shunter::cuda {
namespace {

using namespace gemv;

struct Arguments {
  bool is_down;
  bool has_row_scales;  // Whether any of the launch's weights has them.
  Routing routing;
  int choices;  // A token's top k, plus one if there is a shared expert.
  Bf16* inner;  // [tokens, choices, width]. A token's rows are in order of `Pick::place`.
  int width;
  volatile int* abort_flag;
  Layout layout;
  int expert_size;  // An expert's tiles of gate and up, or its steps of down.
  FastDivisor by_expert_size;
  // For gate and up.
  InputRows input;
  const float* shared_gate;
  float swiglu_limit;
  bool follows_shared;  // The launch before has waited for the logits, and writes nothing read here.
  FastDivisor by_blocks;
  // For down.
  int block_tiles;
  epilogue::Output out;

  Weights weights[2][2];  // [routed, shared][gate or down, up]
};

/// One of a token's experts, held by one lane. The shared expert is numbered after the last local one.
template <int kExpertsPerLane>
struct Pick {
  Choice<kExpertsPerLane> choice;
  int expert = -1;  // It stays -1 for another rank's expert, and for padding.
  int place = 0;    // The index among the token's picks that are not -1.
  int count = 0;    // The number of such picks.

  Pick() = default;
  __device__ Pick(const Arguments& a, int token) {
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

/// Blocks of down: x over tiles, y over tokens. They are triggered only once the logits are ready.
__device__ Tiles tiles_of_down(const Arguments& a, int experts) {
  const int first = blockIdx.x * a.block_tiles;
  return {first, min(first + a.block_tiles, ceil_div(a.out.width, kTileRows)), experts * a.expert_size};
}

template <Format kFormat>
__device__ void await_inner(const Arguments& a, auto& stream, int experts) {
  stream.dequantize_ahead();
  pdl_wait();
  stage_input<kFormat>(a.layout, a.inner + blockIdx.y * a.choices * a.width, 1, experts * a.width,
                       [&] { stream.await_full_ring(); });
  if (is_microscaled(kFormat)) __syncthreads();
}

// Gate and up, whose tiles alternate. With microscaled weights it is also down.
template <Format kFormat, int kExpertsPerLane>
__global__ void __launch_bounds__(kThreads, 2) sm90_fused_moe_kernel(const __grid_constant__ Arguments a) {
  __shared__ Slots slots;
  __shared__ float router_weights[kMaxGemvTokens][kMaxTopK];
  const Layout& layout = a.layout;
  const bool is_down = is_microscaled(kFormat) && a.is_down;
  const bool starts_early = is_down || a.follows_shared;
  if (starts_early) pdl_trigger();
  prefetch_arguments(a);
  if (threadIdx.x < 4) a.weights[threadIdx.x / 2][threadIdx.x % 2].prefetch_map();
  WarpPipelines::init(kFormat);
  NormedInput<kFormat, true> input(a.input, a.shared_gate);
  slots.clear();
  if (!starts_early) pdl_wait();

  // The last warps route, since a short input is staged by the first ones alone.
  const int token = kWarps - 1 - uniform(threadIdx.x / kWarp);
  Pick<kExpertsPerLane> pick;
  if (token < layout.tokens) pick = {a, is_down ? static_cast<int>(blockIdx.y) : token};
  if (token == 0) slots.add(0, pick.expert, pick.place);
  if (!is_down) input.stage(layout, layout.tokens);
  __syncthreads();
#pragma unroll 1
  for (int turn = 1; turn < layout.tokens; ++turn) {
    if (token == turn) slots.add(token, pick.expert, pick.place);
    __syncthreads();
  }

  const auto store_inner = [&](const Sum& sum) {
    const epilogue::Channel channel{input.factor(sum.token)};
    const float up = __shfl_xor_sync(kAllLanes, sum.value, kTileRows);
    if (!sum.exists || sum.tile % 2 != 0) return;
    const int slot = a.by_expert_size.divide(sum.tile);
    const int place = slots.place(slot, sum.token);
    if (place == Slots::kNone) return;
    const int column = (sum.tile - slot * a.expert_size) * (kTileRows / 2) + sum.row;
    const auto scaled = [&](int which, float value) {
      if constexpr (kFormat == Format::kBlockFp8) {
        if (a.has_row_scales) {
          const bool is_shared = slots.expert(slot) == a.routing.local_experts;
          value *=
              a.weights[is_shared][which].channel_scale<kFormat>(is_shared ? 0 : slots.expert(slot), column);
        }
      }
      return channel(value);
    };
    const float result = router_weights[sum.token][place] *
                         epilogue::activate(scaled(0, sum.value), scaled(1, up), a.swiglu_limit);
    epilogue::Output{a.inner}.store((sum.token * a.choices + place) * a.width + column, result);
  };
  // One lookup serves both launches, so that they share its instructions too.
  const auto piece_at = [&](uint32_t tile, int step) {
    const int index = is_down ? step : tile;
    const int slot = a.by_expert_size.divide(index);
    const int within = index - slot * a.expert_size;
    const int expert = uniform(slots.expert(slot));
    const bool is_shared = expert == a.routing.local_experts;
    return Piece{a.weights[is_shared][is_down ? 0 : tile & 1], is_shared ? 0 : expert,
                 is_down ? tile : static_cast<uint32_t>(within) / 2, is_down ? within : step};
  };
  const int count = uniform(slots.count());
  const int pairs = count * (a.expert_size >> 1);
  const Tiles tiles = is_down
                          ? tiles_of_down(a, count)
                          : Tiles{2 * a.by_blocks.divide(pairs * blockIdx.x),
                                  2 * a.by_blocks.divide(pairs * (blockIdx.x + 1)), a.weights[0][0].steps};
  WeightStream<kFormat, kMaxGemvTokens, decltype(piece_at)> stream(layout, tiles, piece_at, a.abort_flag);
  if (is_down) {
    await_inner<kFormat>(a, stream, count);
  } else {
    if (token < layout.tokens) {
      const float routed = pick.choice.weight(a.routing, token);
      const float shared =
          a.shared_gate == nullptr ? 1 : sigmoid(input.gate_logit(token) * input.factor(token));
      if (pick.expert >= 0)
        router_weights[token][pick.place] = pick.expert == a.routing.local_experts ? shared : routed;
    }
    if (blockIdx.x == 0 && threadIdx.x < Slots::kCapacity) slots.report(a.routing);
  }
  stream.run([&](const Sum& sum) { is_down ? sum.store(a.out, blockIdx.y) : store_inner(sum); });
  if (a.follows_shared) pdl_wait();  // Later launches wait only for this one.
}

// Down, in BF16 or block FP8.
template <Format kFormat, int kExpertsPerLane, bool kPerChannel = false>
__global__ void __launch_bounds__(kThreads, 2)
    sm90_fused_moe_down_kernel(const __grid_constant__ Arguments a) {
  __shared__ int experts[kMaxTopK];
  __shared__ int count;
  const int token = blockIdx.y;
  pdl_trigger();
  // While the first launch streams, every miss takes microseconds, so the routing warp waits for no other.
  if (uniform(threadIdx.x / kWarp) == 1) {
    const Pick<kExpertsPerLane> pick(a, token);
    if (pick.expert >= 0) experts[pick.place] = pick.expert;
    if (threadIdx.x % kWarp == 0) count = pick.count;
  } else {
    prefetch_arguments(a);
    if (threadIdx.x < 2) a.weights[threadIdx.x][0].prefetch_map();
  }
  WarpPipelines::init(kFormat);
  __syncthreads();

  const auto piece_at = [&](uint32_t tile, int step) {
    const int place = a.by_expert_size.divide(step);
    const int expert = uniform(experts[place]);
    const bool is_shared = expert == a.routing.local_experts;
    return Piece{a.weights[is_shared][0], is_shared ? 0 : expert, tile, step - place * a.expert_size};
  };
  const int picked = uniform(count);
  WeightStream<kFormat, 1, decltype(piece_at), kPerChannel> stream(a.layout, tiles_of_down(a, picked),
                                                                   piece_at, a.abort_flag);
  await_inner<kFormat>(a, stream, picked);
  stream.run([&](const Sum& sum) { sum.store(a.out, token); });
}

bool any_has_row_scales(const Arguments& a) {
  return std::ranges::any_of(a.weights, [](const auto& two) {
    return two[0].row_scales != nullptr || two[1].row_scales != nullptr;
  });
}

auto kernel_for(Format format, const Arguments& a) {
  return with_experts_per_lane(a.routing, [&]<int kEach>() {
    return with_format(format, [&]<Format kFormat>() {
      if constexpr (kFormat == Format::kBlockFp8) {
        if (a.is_down && a.has_row_scales) return sm90_fused_moe_down_kernel<kFormat, kEach, true>;
      }
      if constexpr (!is_microscaled(kFormat)) {
        if (a.is_down) return sm90_fused_moe_down_kernel<kFormat, kEach>;
      }
      return sm90_fused_moe_kernel<kFormat, kEach>;
    });
  });
}

}  // namespace

void fused_moe(const Queue& queue, const FusedMoe& op) {
  const int tokens = extent(op.input.rows, 0);
  const bool shared_is_apart = op.shared.gate && op.shared.gate.format() != op.experts.gate.format();
  const GatedWeights shared = shared_is_apart ? GatedWeights{} : op.shared;
  const Arguments common{.routing = Routing::of(op.route),
                         .choices = extent(op.inner, 0) / tokens - (shared_is_apart ? 1 : 0),
                         .inner = op.inner.data<Bf16>(),
                         .width = extent(op.inner, 1),
                         .abort_flag = queue.abort_flag};

  Arguments down = common;
  down.is_down = true;
  down.weights[0][0] = Weights::of(op.experts.down);
  down.weights[1][0] = Weights::of(shared.down);
  down.has_row_scales = any_has_row_scales(down);
  down.expert_size = down.weights[0][0].steps;
  down.by_expert_size = FastDivisor(down.expert_size);
  const int down_tiles = ceil_div(down.weights[0][0].rows, kTileRows);
  down.block_tiles = ceil_div(down_tiles, std::max(queue.sm_count / tokens, 1));
  down.out = epilogue::Output::of(op.out);
  const auto down_kernel = kernel_for(op.experts.down.format(), down);
  down.layout = Layout::of(
      {op.experts.down.format(), 1, common.choices * down.expert_size, down.block_tiles, kSmallBlockBytes},
      down_kernel);

  Arguments gate_up = common;
  gate_up.weights[0][0] = Weights::of(op.experts.gate);
  gate_up.weights[0][1] = Weights::of(op.experts.up);
  gate_up.weights[1][0] = Weights::of(shared.gate);
  gate_up.weights[1][1] = Weights::of(shared.up);
  gate_up.has_row_scales = any_has_row_scales(gate_up);
  gate_up.expert_size = 2 * common.width / kTileRows;
  gate_up.by_expert_size = FastDivisor(gate_up.expert_size);
  gate_up.input = InputRows::of(op.input);
  gate_up.shared_gate = op.shared_gate.data<float>();
  gate_up.swiglu_limit = op.experts.swiglu_limit;
  gate_up.follows_shared = shared_is_apart;
  gate_up.by_blocks = FastDivisor(queue.sm_count);
  const int tiles = 2 * ceil_div(tokens * common.choices * common.width / kTileRows, queue.sm_count);
  // With microscaled weights, the first launch may have the shared memory that the second leaves.
  const int spare_bytes = is_microscaled(op.experts.gate.format())
                              ? std::max(kSmallBlockBytes - down.layout.block_bytes, 0) / 1024 * 1024
                              : 0;
  const auto gate_up_kernel = kernel_for(op.experts.gate.format(), gate_up);
  gate_up.layout = Layout::of(
      {op.experts.gate.format(), tokens, gate_up.weights[0][0].steps, tiles, kLargeBlockBytes + spare_bytes},
      gate_up_kernel);

  Tensor shared_inner;
  if (shared_is_apart) {
    shared_inner = {
        op.inner[tokens * common.choices].data(), DType::kBF16, {tokens, op.shared.down.columns()}};
    gated_gemv(queue, op.input, op.shared, shared_inner, kSmallBlockBytes - spare_bytes);
  }
  launch(queue, gate_up_kernel, grid_of(queue.sm_count, gate_up.layout.bytes), gate_up);
  launch(queue, down_kernel, grid_of(dim3(ceil_div(down_tiles, down.block_tiles), tokens), down.layout.bytes),
         down);
  if (!shared_is_apart) return;
  fused_gemv(
      queue,
      {.input = {shared_inner}, .weight = op.shared.down, .out = {op.out.rows, /*adds=*/true, op.out.scale}});
}

}  // namespace shunter::cuda
