// Hyper-connections, in two kernels. The first updates the streams and multiplies them by the projection, a
// slice of channels in each block. The second sums the slices' logits, collapses the streams and normalises.
// Slices have a fixed width, so a token's result does not depend on its batch.
//
// Sinkhorn's iterations take a thread about 2 us, and only the next op needs their result. With few tokens
// they are therefore left to that op's first kernel, which runs them while the block's last GEMM ends.

#include <algorithm>

#include "ops/cuda/elementwise/hyper_connections.h"
#include "ops/cuda/elementwise/norm_arguments.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

namespace shunter::cuda {
namespace {

constexpr int kStreams = kHyperStreams;
constexpr int kLogits = kStreams * (kStreams + 2);
constexpr int kCoefficients = kLogits - kStreams;
/// A slice's sums are its logits and then its squares. The workspace holds them as [T, quads, slices, 4].
constexpr int kQuads = kLogits / 4 + 1;
static_assert(kStreams == 4 && 4 * kQuads <= kHyperSliceSums);

// An MMA takes the projection's rows by the tokens of a tile. Each warpgroup has tiles of its own.
constexpr int kTileTokens = 8;
constexpr int kRowTiles = kLogits / 8;
constexpr int kSliceWarps = kWarpgroup / kWarp;
constexpr int kGroups = 2;
constexpr int kBlockTokens = kGroups * kTileTokens;
static_assert(kHyperSliceChannels == kSliceWarps * 4 * Float8::kSize);

struct Arguments {
  ResidualNorm norm;
  WeightedRows update;
  const float* projection;
  const float* bias;
  const float* scales;
  float* coefficients;
  float* workspace;
  int tokens;
  int slices;
  int logits;
  int iterations;
  float epsilon;
  StreamState state;
  bool defers_sinkhorn;  // `coefficients` then holds their logits.
  int coefficient_blocks;
  int lookahead;  // A block of the second kernel prefetches for the one that starts this many later.

  __device__ Bf16* stream(int64_t token, int index) const {
    return norm.residual + (token * kStreams + index) * norm.hidden;
  }
  __device__ float* sums(int64_t token, int quad, int slice) const {
    return workspace + ((token * kQuads + quad) * slices + slice) * 4;
  }
  __device__ float stream_norm_factor(float squares) const {
    return norm_factor(squares / static_cast<float>(kStreams * norm.hidden) + norm.epsilon);
  }
};

/// It is NaN for an overflow, which would otherwise give a plausible coefficient.
__device__ float checked_sigmoid(float logit) {
  return __fdividef(1, 1 + __expf(-logit)) + nan_unless_finite(logit);
}

/// One token's.
struct __align__(16) Coefficients {
  float post[kStreams];
  float comb[kStreams][kStreams];

  /// Turns logits into coefficients.
  __device__ void activate(const Arguments& a) {
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      post[j] = 2 * checked_sigmoid(post[j]);
      const float peak = fmaxf(fmaxf(comb[j][0], comb[j][1]), fmaxf(comb[j][2], comb[j][3]));
      for (float& value : comb[j]) value = __fadd_rn(__expf(value - peak), nan_unless_finite(value));
    }
    divide_by_sums<true>(0);
    for (auto& row : comb) {
      for (float& value : row) value += a.epsilon;
    }
    divide_by_sums<false>(a.epsilon);
#pragma unroll 1
    for (int iteration = 1; iteration < a.iterations; ++iteration) {
      divide_by_sums<true>(a.epsilon);
      divide_by_sums<false>(a.epsilon);
    }
  }

  template <bool kOfRows>
  __device__ void divide_by_sums(float epsilon) {
#pragma unroll
    for (int line = 0; line < kStreams; ++line) {
      const auto at = [&](int i) -> float& { return kOfRows ? comb[line][i] : comb[i][line]; };
      float inverse;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"((at(0) + at(1)) + (at(2) + at(3)) + epsilon));
#pragma unroll
      for (int i = 0; i < kStreams; ++i) at(i) = __fmul_rn(at(i), inverse);  // Both kernels must round alike.
    }
  }

  /// Those by which each stream gains the update.
  __device__ static Coefficients identity() {
    return {{1, 1, 1, 1}, {{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}}};
  }
  __device__ static Coefficients load(const Arguments& a, int token) {
    Coefficients loaded;
#pragma unroll
    for (int i = 0; i <= kStreams; ++i) {
      const float4 four = __ldcg(reinterpret_cast<const float4*>(a.coefficients + token * kCoefficients) + i);
      float(&row)[kStreams] = i == 0 ? loaded.post : loaded.comb[i - 1];
      row[0] = four.x, row[1] = four.y, row[2] = four.z, row[3] = four.w;
    }
    return loaded;
  }
};

struct MixShared {
  // A weight is the sum of two BF16 values, which keep 16 of its bits. They are an MMA's rows g and g + 8.
  uint4 weights[kSliceWarps][kStreams][kRowTiles][2][kWarp];
  float sums[2][kGroups][kSliceWarps][kTileTokens][kHyperSliceSums + 4];  // The padding spreads the banks.
  Coefficients coefficients[kBlockTokens];
};

/// A thread of the first kernel. It has eight channels of each stream of one token of its warpgroup's tile.
class Mixer {
 public:
  __device__ Mixer(const Arguments& a, MixShared& shared) : a_(a), shared_(shared) {}

  __device__ int first_token() const { return blockIdx.y * kBlockTokens + group_ * kTileTokens; }

  /// The whole block calls it. `meanwhile()` runs while the weights load.
  __device__ void stage_weights(const auto& meanwhile) const {
    constexpr int kEach = kStreams / kGroups;
    Float8 loaded[kEach][kRowTiles];
#pragma unroll
    for (int i = 0; i < kEach * kRowTiles; ++i) {
      const int row = i % kRowTiles * 8 + lane_ / 4;
      const int index = (row * kStreams + group_ * kEach + i / kRowTiles) * a_.norm.hidden + column_;
      loaded[i / kRowTiles][i % kRowTiles] =
          row < a_.logits && column_ < a_.norm.hidden ? load8(a_.projection + index) : Float8{};
    }
    meanwhile();
#pragma unroll
    for (int i = 0; i < kEach * kRowTiles; ++i) {
      Float8 rest = loaded[i / kRowTiles][i % kRowTiles];
      const uint4 high = pack(rest);
#pragma unroll
      for (int j = 0; j < Float8::kSize; ++j) rest.at[j] -= unpack(high).at[j];
      const uint4 low = pack(rest);
      auto& operands = shared_.weights[warp_][group_ * kEach + i / kRowTiles][i % kRowTiles];
      operands[0][lane_] = {high.x, low.x, high.y, low.y};
      operands[1][lane_] = {high.z, low.z, high.w, low.w};
    }
    __syncthreads();
  }

  /// Starts on the tile that begins with `first`. Lanes past the last token or channel compute zeros.
  __device__ void load_streams(int first) {
    token_ = min(first + lane_ / 4, a_.tokens - 1);
    exists_ = first + lane_ / 4 < a_.tokens && column_ < a_.norm.hidden;
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      const bool loads = exists_ && a_.state != StreamState::kEmpty;
      streams_[j] = loads ? stream_16_bytes(a_.stream(token_, j) + column_) : uint4{};
    }
  }
  /// Asks L2 for what the warpgroup will read of the tile that begins with `first`.
  __device__ void prefetch(int first) const {
    const int64_t token = first + lane_ / 4;
    // A quad's lanes take the slice's two lines of two rows, and each warp has other rows.
    const int column = blockIdx.x * kHyperSliceChannels + lane_ % 2 * (kHyperSliceChannels / 2);
    if (token >= a_.tokens || column >= a_.norm.hidden) return;
    const WeightedRows& update = a_.update;
    const int rows = kStreams + update.count + (update.shared != nullptr ? 1 : 0);
#pragma unroll 1
    for (int row = 2 * warp_ + lane_ % 4 / 2; row < rows; row += 2 * kSliceWarps) {
      const int of_update = row - kStreams;
      const Bf16* start = of_update < 0 ? a_.stream(token, row)
                          : of_update < update.count
                              ? update.rows + (token * update.count + of_update) * update.hidden
                              : update.shared + token * update.hidden;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(start + column));
    }
  }
  __device__ int token() const { return token_; }

  template <int kBatch>
  __device__ Float8 load_update() const {
    return exists_ ? a_.update.sum<kBatch, false>(token_, column_) : Float8{};
  }

  __device__ void mix(const Coefficients& by) {
#pragma unroll
    for (int k = 0; k < kStreams; ++k) {
      gains_[k] = by.post[k] * a_.norm.update_scale;
#pragma unroll
      for (int i = 0; i < Float8::kSize; ++i) {
        float& value = mixed_[k].at[i] = 0;
#pragma unroll
        for (int j = 0; j < kStreams; ++j) value = fmaf(by.comb[j][k], unpack(streams_[j]).at[i], value);
        asm volatile("" : "+f"(value));  // This keeps the work on its side of a PDL wait.
      }
    }
  }

  /// Stores the new streams and the slice's sums. Whole warpgroups call it, with `parity` 0 and 1 in turn.
  __device__ void finish(const Float8& update, int first, int parity) {
    float products[kRowTiles][4] = {};
    float squares[4] = {};
#pragma unroll
    for (int k = 0; k < kStreams; ++k) {
#pragma unroll
      for (int i = 0; i < Float8::kSize; ++i)
        mixed_[k].at[i] = fmaf(gains_[k], update.at[i], mixed_[k].at[i]);
      const uint4 x = pack(mixed_[k]);
      if (exists_) store_16_bytes(a_.stream(token_, k) + column_, x);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 b = half == 0 ? uint2{x.x, x.y} : uint2{x.z, x.w};
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m)
          mma_bf16(products[m], shared_.weights[warp_][k][m][half][lane_], b.x, b.y);
        mma_bf16(squares, {b.x, 0, b.y, 0}, b.x, b.y);  // The diagonal has each token's product with itself.
      }
    }
    auto& sums = shared_.sums[parity][group_];
    const int row = lane_ / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = lane_ % 4 * 2 + i;
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m)
        sums[warp_][token][m * 8 + row] = products[m][i] + products[m][2 + i];
      if (token == row) sums[warp_][token][kLogits] = squares[i];
    }
    group_ == 0 ? named_barrier_sync<kWarpgroup>(1) : named_barrier_sync<kWarpgroup>(2);
#pragma unroll
    for (int i = 0; i < kTileTokens / kSliceWarps; ++i) {
      const int token = i * kSliceWarps + warp_;
      if (lane_ > kLogits || first + token >= a_.tokens) continue;
      const auto of_warp = [&](int warp) { return sums[warp][token][lane_]; };
      a_.sums(first + token, lane_ / 4, blockIdx.x)[lane_ % 4] =
          (of_warp(0) + of_warp(1)) + (of_warp(2) + of_warp(3));
    }
  }

 private:
  const Arguments& a_;
  MixShared& shared_;
  int lane_ = threadIdx.x % kWarp;
  int warp_ = threadIdx.x / kWarp % kSliceWarps;
  int group_ = warpgroup_index();
  int column_ = blockIdx.x * kHyperSliceChannels + (warp_ * 4 + lane_ % 4) * Float8::kSize;
  int token_;
  bool exists_;
  uint4 streams_[kStreams];
  Float8 mixed_[kStreams];
  float gains_[kStreams];
};

// Blocks: x over slices, y over tokens. With `kIsOneTile` all but the update is done before the PDL wait.
template <bool kIsOneTile, int kBatch>
__global__ void __launch_bounds__(kGroups* kWarpgroup, 2)
    mix_streams_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) uint8_t memory[];
  auto& shared = *reinterpret_cast<MixShared*>(memory);
  Mixer mixer(a, shared);
  const bool is_connected = a.state == StreamState::kConnected;
  const auto coefficients_of = [&](int token) {
    return is_connected ? Coefficients::load(a, token) : Coefficients::identity();
  };
  int first = mixer.first_token();
  if constexpr (kIsOneTile) {
    if (a.state == StreamState::kGiven) pdl_wait();
    mixer.load_streams(first);
    mixer.stage_weights([&] {
      if (threadIdx.x >= kBlockTokens) return;
      Coefficients own = coefficients_of(min(blockIdx.y * kBlockTokens + threadIdx.x, a.tokens - 1));
      if (is_connected) own.activate(a);
      shared.coefficients[threadIdx.x] = own;
    });
    mixer.mix(shared.coefficients[mixer.token() % kBlockTokens]);
    pdl_wait();
    if (first < a.tokens) mixer.finish(mixer.load_update<kBatch>(), first, 0);
  } else {
    mixer.stage_weights([] {});
    pdl_wait();
#pragma unroll 1
    for (int parity = 0; first < a.tokens; first += gridDim.y * kBlockTokens, parity ^= 1) {
      mixer.load_streams(first);
      const Coefficients own = coefficients_of(mixer.token());
      mixer.prefetch(first + gridDim.y * kBlockTokens);
      const Float8 update = mixer.load_update<kBatch>();
      mixer.mix(own);
      mixer.finish(update, first, parity);
    }
  }
}

// A warp takes a token, and a lane one of its logits.
__device__ void store_coefficients(const Arguments& a) {
  const int warps = blockDim.x / kWarp;
  const int token = blockIdx.x * warps + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int index = min(kStreams + lane, kLogits);
  const float scale = a.scales[lane < kStreams ? 1 : 2];
  const float bias = a.bias[min(index, kLogits - 1)];
  pdl_wait();
  if (token < a.tokens) {
    float sum = 0;
#pragma unroll 32
    for (int slice = 0; slice < a.slices; ++slice) sum += __ldcg(a.sums(token, index / 4, slice) + index % 4);
    const float factor = a.stream_norm_factor(__shfl_sync(kAllLanes, sum, kCoefficients));
    if (lane < kCoefficients) a.coefficients[token * kCoefficients + lane] = sum * factor * scale + bias;
  }
  if (a.defers_sinkhorn) return;
  __syncthreads();
  const int own_token = blockIdx.x * warps + threadIdx.x;
  if (threadIdx.x >= warps || own_token >= a.tokens) return;
  Coefficients own = Coefficients::load(a, own_token);
  own.activate(a);
  reinterpret_cast<Coefficients*>(a.coefficients)[own_token] = own;
}

// The blocks that store the coefficients, and then one block a token. The last tokens go first, since L2
// still has their streams.
template <int kVectors>
__global__ void __launch_bounds__(kMostRowThreads, kVectors == 1 ? 2 : 1)
    collapse_streams_kernel(const __grid_constant__ Arguments a) {
  if (blockIdx.x < a.coefficient_blocks) return store_coefficients(a);
  const int64_t token = gridDim.x - 1 - blockIdx.x;
  Float8 gains[kVectors];
  a.norm.load_gains(gains);
  const float scale = a.scales[0];
  const float biases[] = {a.bias[0], a.bias[1], a.bias[2], a.bias[3]};
  pdl_wait();

  uint4 streams[kVectors][kStreams] = {};
#pragma unroll
  for (int i = 0; i < kVectors * kStreams; ++i) {
    const int column = column_of(i / kStreams);
    if (column < a.norm.hidden)
      streams[i / kStreams][i % kStreams] = stream_16_bytes(a.stream(token, i % kStreams) + column);
  }
  if (threadIdx.x == 0 && token >= a.lookahead) {
    prefetch_to_l2(a.stream(token - a.lookahead, 0), kStreams * a.norm.hidden * sizeof(Bf16));
    prefetch_to_l2(a.sums(token - a.lookahead, 0, 0), kQuads * a.slices * sizeof(float4));
  }
  float logits[kStreams] = {};
  float squares = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int slice = v * kWarp + threadIdx.x % kWarp;
    if (slice >= a.slices) continue;
    const float4 four = __ldcg(reinterpret_cast<const float4*>(a.sums(token, 0, slice)));
    squares += __ldcg(a.sums(token, kQuads - 1, slice));
    const float loaded[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int k = 0; k < kStreams; ++k) logits[k] += loaded[k];
  }
  const float factor = a.stream_norm_factor(lanes_sum(squares)) * scale;
  Float8 values[kVectors] = {};
#pragma unroll
  for (int k = 0; k < kStreams; ++k) {
    const float pre = checked_sigmoid(lanes_sum(logits[k]) * factor + biases[k]) + a.epsilon;
#pragma unroll
    for (int i = 0; i < kVectors * Float8::kSize; ++i)
      values[i / Float8::kSize].at[i % Float8::kSize] +=
          pre * unpack(streams[i / Float8::kSize][k]).at[i % Float8::kSize];
  }
  a.norm.normalize_values(token, gains, values);
}

template <bool kIsOneTile>
auto mix_kernel_for(const WeightedRows& update) {
  // A batch of seven takes DeepSeek-V4's top 6 and a shared expert.
  return update.count == 1 ? mix_streams_kernel<kIsOneTile, 1> : mix_streams_kernel<kIsOneTile, 7>;
}

}  // namespace

void hyper_connect(const Queue& queue, const HyperConnect& op) {
  require(op.stream_count() == kStreams, "the kernels take ", kStreams, " streams, not ", op.stream_count());
  const AddRmsNorm& norm = op.norm;
  const int tokens = extent(norm.out, 0);
  const int hidden = extent(norm.out, 1);
  const int slices = ceil_div(hidden, kHyperSliceChannels);
  const int tiles = ceil_div(tokens, kBlockTokens);
  const int resident_tiles = std::max(2 * queue.sm_count / slices, 1);
  static_assert(kMostRowThreads * Float8::kSize == kWarp * kHyperSliceChannels,
                "a lane sums a slice a vector");
  const int vectors = ceil_div(hidden, kMostRowThreads * Float8::kSize);
  const int warps = ceil_div(hidden, vectors * Float8::kSize * kWarp);
  const Arguments a{.norm = residual_norm_of(norm),
                    .update = weighted_rows_of(norm.update),
                    .projection = op.weights.projection.data<float>(),
                    .bias = op.weights.bias.data<float>(),
                    .scales = op.weights.scales.data<float>(),
                    .coefficients = op.coefficients.data<float>(),
                    .workspace = op.workspace.data<float>(),
                    .tokens = tokens,
                    .slices = slices,
                    .logits = extent(op.weights.projection, 0),
                    .iterations = op.weights.iterations,
                    .epsilon = op.weights.epsilon,
                    .state = op.state,
                    .defers_sinkhorn = tiles <= resident_tiles,
                    .coefficient_blocks = op.is_head() ? 0 : ceil_div(tokens, warps),
                    .lookahead = 2 * queue.sm_count};
  launch(queue, a.defers_sinkhorn ? mix_kernel_for<true>(a.update) : mix_kernel_for<false>(a.update),
         {.blocks = dim3(slices, std::min(tiles, resident_tiles)),
          .threads = kGroups * kWarpgroup,
          .shared_bytes = sizeof(MixShared),
          .max_carveout = true},
         a);
  launch(
      queue,
      vectors == 1   ? collapse_streams_kernel<1>
      : vectors == 2 ? collapse_streams_kernel<2>
                     : collapse_streams_kernel<4>,
      {.blocks = dim3(a.coefficient_blocks + tokens), .threads = dim3(warps * kWarp), .max_carveout = true},
      a);
}

}  // namespace shunter::cuda
