#pragma once

#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/gemm/sm90/sm90_gemv_layout.cuh"
#include "ops/cuda/gemm/sm90/sm90_gemv_microscaled.cuh"
#include "ops/cuda/ptx/sm90_wgmma.cuh"

// The main loop of the fused GEMV and MoE kernels. Dequantising FP8 weights in registers takes an SM as long
// as HBM takes to bring them, so here they go by TMA straight to WGMMA.
//
// WGMMA needs 64 rows. A warpgroup gives it four K steps of its 16 rows, and the input's four steps as
// columns of their own. Each warp keeps the columns of its step.
//
// Microscaled weights take the same way to shared memory, but each warp dequantises and multiplies its own.
namespace shunter::cuda::gemv {

/// A weight, or a stack of them.
struct Weights {
  CUtensorMap map;
  const float* scales;      // Block FP8's.
  const float* row_scales;  // NVFP4's, or per-channel FP8's.
  const uint4* micro_scales;
  int rows;
  int steps;
  int scale_rows;

  static Weights of(const Matrix& matrix) {
    if (!matrix) return {};
    const Tensor& values = matrix.values;
    const int rows = extent(values, -2);
    const int64_t row_bytes = row_value_bytes(matrix.format(), matrix.columns());
    return {tma_descriptor({values.data(), row_bytes, row_bytes, rows, values.bytes() / row_bytes / rows},
                           kTileRows),
            matrix.scales.data<float>(),
            matrix.row_scales.data<float>(),
            matrix.scales.data<uint4>(),
            rows,
            static_cast<int>(row_bytes / kStepBytes),
            ceil_div(rows, kScaleBlock)};
  }

  /// Per-channel FP8's scale for a row, which the sums of a `WeightStream` lack. It is 1 for other weights.
  template <Format kFormat>
  __device__ float channel_scale(int matrix, int row) const {
    if (kFormat != Format::kBlockFp8 || row_scales == nullptr) return 1;
    return __ldg(row_scales + (matrix * rows + min(row, rows - 1)));
  }

  __device__ void prefetch_map() const {
    if (rows > 0) prefetch_tma_descriptor(map);
  }
};

/// One step along K of a tile.
struct Piece {
  const Weights& weights;
  int matrix;
  uint32_t tile;
  int step;
};

struct Tiles {
  int first;
  int end;
  int steps;
};

/// A lane's accumulator. The lane 16 away has the same row of the neighbouring tile.
struct Sum {
  bool exists;
  int tile;
  int token;
  int row;
  float value;

  __device__ void store(const epilogue::Output& out, int out_row, float factor = 1) const {
    const int column = kTileRows * tile + row;
    if (!exists || column >= out.width) return;
    out.store(static_cast<uint32_t>(out_row * out.width + column), epilogue::Channel{factor}(value));
  }
};

/// Each warp is the producer of its own part of the ring, so no warp waits for another to empty it.
struct WarpPipelines {
  Mbarrier full[kMaxRounds][kWarps];
  float scales[kMaxRounds][kWarps];  // Block FP8's.

  __device__ static WarpPipelines& shared() {
    __shared__ WarpPipelines feeds;
    return feeds;
  }

  /// Every warp calls it, before it makes a `WeightStream`.
  __device__ static void init(Format format) {
    const int scale_lanes = is_microscaled(format) ? kWarp : format == Format::kBlockFp8 ? 1 : 0;
    if (threadIdx.x % kWarp < kMaxRounds)
      shared().full[threadIdx.x % kWarp][threadIdx.x / kWarp].init(1 + scale_lanes);
    fence_proxy_async();
    __syncwarp();
  }
};

/// `piece_at(tile, step)` gives a `Piece`. `kMaxTokens` is 1 or kMaxGemvTokens. With `kScalesPieces` it
/// applies per-channel FP8's scales itself, as it must where K runs through several matrices.
template <Format kFormat, int kMaxTokens, typename PieceAt, bool kScalesPieces = false>
class WeightStream {
  static constexpr bool kFp8 = kFormat == Format::kBlockFp8;
  static constexpr bool kMicroscaled = is_microscaled(kFormat);
  // WGMMA gives a lane sums for every token, and mma.sync for two.
  static constexpr int kLaneTokens = kMicroscaled ? 2 : kMaxTokens;

 public:
  /// Starts to fill the ring. If `is_throttled` it requests one round at a time, since the loads and stores
  /// of the kernel that is still running queue behind all that has been requested.
  __device__ WeightStream(const Layout& layout, const Tiles& tiles, const PieceAt& piece_at,
                          volatile int* abort_flag, bool is_throttled = false)
      : layout_(layout),
        tiles_(tiles),
        piece_at_(piece_at),
        abort_flag_(abort_flag),
        next_tile_(tiles.first + own_tile()) {
#pragma unroll 1
    for (int round = 0; round < layout.rounds; ++round) {
      const bool has_piece = next_tile_ < tiles.end && next_step_ < tiles.steps;
      fetch(round);
      if (is_throttled && has_piece && round + 1 < layout.rounds && next_tile_ < tiles.end)
        WarpPipelines::shared().full[round][warp_].wait(0, abort_flag);
    }
  }

  /// With one token and microscaled weights, call it before the PDL wait. If the ring holds all of the
  /// block's weights, it dequantises as many as the registers hold.
  __device__ void dequantize_ahead() {
    if constexpr (kMicroscaled) {
      is_ahead_ = count() <= layout_.batch &&
                  count() * ceil_div(tiles_.steps, kWarps) <= layout_.rounds * tiles_at_once();
      if (!is_ahead_) return;
      if (own_step() < tiles_.steps && own_tile() < count())
        WarpPipelines::shared().full[0][warp_].wait(0, abort_flag_);
      ahead_ = pieces_.dequantize(0, 0);
    }
  }

  /// With one token, call it before `run`, ideally while the input is loading.
  __device__ void await_full_ring() {
    if (!has_full_ring()) return;
#pragma unroll
    for (int round = 0; round < kMaxRounds; ++round) {
      if (has_step(round)) WarpPipelines::shared().full[round][warp_].wait(0, abort_flag_);
      scales_[round] = kFp8 && has_step(round) ? WarpPipelines::shared().scales[round][warp_] : 1;
    }
  }

  /// Call it after staging this thread's input, and with microscaled weights after synchronising the block
  /// too. With several tokens, whole warps call `finish(sum)`.
  __device__ void run(const auto& finish) {
    if constexpr (kMaxTokens == 1 && !kMicroscaled && !kScalesPieces) {
      if (has_full_ring()) {
        if (is_one_tile() ? tiles_.steps > 2 * kWarps : count() > 2) return run_from_full_ring<3>(finish);
        return run_from_full_ring<2>(finish);
      }
    }
    if constexpr (kMicroscaled) {
      if (is_ahead_) return run_from_ahead(finish);
    }
    run_while_fetching(finish);
  }

 private:
  __device__ int tokens() const { return kMaxTokens == 1 ? 1 : layout_.tokens; }
  __device__ int count() const { return tiles_.end - tiles_.first; }

  // A short row has too few steps for all the warps. If they dequantise, half of them take every other tile.
  __device__ int tiles_at_once() const { return kMicroscaled && tiles_.steps <= kWarps / 2 ? 2 : 1; }
  __device__ int own_tile() const { return tiles_at_once() == 2 ? warp_ / (kWarps / 2) : 0; }
  __device__ int own_step() const { return tiles_at_once() == 2 ? warp_ % (kWarps / 2) : warp_; }

  // A full ring holds all of the block's weights: one tile's rounds, or one round of each tile.
  __device__ bool has_full_ring() const {
    return kMaxTokens == 1 && !kMicroscaled && !kScalesPieces && next_tile_ >= tiles_.end &&
           count() <= layout_.batch;
  }
  __device__ bool is_one_tile() const { return tiles_.steps > kWarps; }
  __device__ int step_of(int round) const { return is_one_tile() ? warp_ + round * kWarps : warp_; }
  __device__ bool has_step(int round) const {
    return step_of(round) < tiles_.steps && (is_one_tile() || round < count());
  }

  // All rounds go in one WGMMA batch, which takes a third of the time.
  template <int kRounds, typename Finish>
  __device__ void run_from_full_ring(const Finish& finish) {
    await_staging();
    float products[kRounds][4];
    for (auto& one : products) fence_registers(one);
    wgmma_fence();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) issue(products[round], round, step_of(round));
    wgmma_commit();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (kFp8 && has_step(round)) scales_[round] *= *layout_.input_scales(step_of(round));
    }
    wgmma_wait<0>();
    for (auto& one : products) fence_registers(one);

    float2 sums{};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!is_one_tile()) sums = {};
      if (has_step(round)) add_scaled(sums, products[round], scales_[round]);
      if (is_one_tile() ? round == kRounds - 1 : round < count()) keep(sums, 0, is_one_tile() ? 0 : round);
    }
    __syncthreads();
    const int tile = threadIdx.x / kTileRows;
    if (tile < count()) finish(add_up(0, tiles_.first, tile, true));
  }

  // A warp without a piece multiplies whatever is there, and drops the result.
  __device__ void run_from_ahead(const auto& finish) {
    float2 total{};
    int tile = own_tile();
    int step = own_step();
#pragma unroll 1
    for (int round = 0; tile < count();) {
      float2 sums[2] = {total};
      pieces_.multiply(sums, ahead_, round, step < tiles_.steps ? step : 0);
      if (step < tiles_.steps) total = sums[0];
      if (threadIdx.x % 4 == 0)
        reinterpret_cast<float2*>(layout_.sums(0, tile))[own_step() * 8 + threadIdx.x % kWarp / 4] = total;
      if (is_one_tile()) {
        step += kWarps;
        if (step >= tiles_.steps) break;
      } else {
        tile += tiles_at_once();
        if (tile >= count()) break;
        total = {};
      }
      if (step < tiles_.steps) WarpPipelines::shared().full[++round][warp_].wait(0, abort_flag_);
      ahead_ = pieces_.dequantize(round, 0);
    }
    __syncthreads();
    tile = threadIdx.x / kTileRows;
    if (tile < count()) finish(add_up(0, tiles_.first, tile, true));
  }

  __device__ void run_while_fetching(const auto& finish) {
    if (!kMicroscaled) await_staging();
    int round = 0;
#pragma unroll 1
    for (int first = tiles_.first; first < tiles_.end; first += layout_.batch) {
      const int count = min(layout_.batch, tiles_.end - first);
#pragma unroll 1
      for (int tile = own_tile(); tile < count; tile += tiles_at_once()) {
        float2 sums[kLaneTokens] = {};
#pragma unroll 1
        for (int step = own_step(); step - own_step() < tiles_.steps; step += kWarps) {
          if ((kMicroscaled ? step : step & ~3) < tiles_.steps)
            kScalesPieces ? multiply_and_scale(sums, round, first + tile, step) : multiply(sums, round, step);
          fetch(round);
          round = round + 1 == layout_.rounds ? 0 : round + 1;
        }
        keep(sums, tile);
      }
      finish_batch(first, count, finish);
      if (first + count < tiles_.end) __syncthreads();
    }
  }

  __device__ static void await_staging() {
    fence_proxy_async();
    __syncthreads();
  }

  __device__ void fetch(int round) {
    if (next_tile_ >= tiles_.end) return;
    if (next_step_ < tiles_.steps) {
      const auto [weights, matrix, tile, step] = piece_at_(next_tile_, next_step_);
      Mbarrier& full = WarpPipelines::shared().full[round][warp_];
      __syncwarp();  // All lanes have read the scale that was here.
      if (elect_one()) {
        full.arrive_expect_tx(kPieceBytes);
        tma_load(layout_.piece<kFormat>(round, warp_), weights.map,
                 {step * kStepBytes, static_cast<int>(tile * kTileRows), matrix}, full, evict_first());
        if constexpr (kFp8) {
          const uint32_t index =
              (matrix * weights.scale_rows + tile * kTileRows / kScaleBlock) * weights.steps + step;
          cp_async(shared_address(&WarpPipelines::shared().scales[round][warp_]), weights.scales + index);
          full.arrive_after_copies();
        }
      }
      if constexpr (kMicroscaled) {
        const uint32_t row = tile * kTileRows;
        const uint32_t scale_step =
            (matrix * weights.scale_rows + row / kScaleTileRows) * weights.steps + step;
        pieces_.fetch_scales(round, weights.micro_scales, scale_step, row % kScaleTileRows);
        if constexpr (kFormat == Format::kNvFp4)
          pieces_.fetch_row_scales(round, weights.row_scales, matrix * weights.rows + row,
                                   weights.rows - row);
        full.arrive_after_copies();
      }
    }
    next_step_ += kWarps;
    if (next_step_ - own_step() >= tiles_.steps) {
      next_step_ = own_step();
      next_tile_ += tiles_at_once();
    }
  }

  // A warp past the last step multiplies whatever is there, and drops the result.
  __device__ void issue(float (&products)[4 * kMaxTokens], int round, int step) const {
    const WgmmaOperand weights(layout_.piece<kFormat>(round, warp_ & ~3));
    const WgmmaOperand input(layout_.input(step, 0));
#pragma unroll
    for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes)
      wgmma_ss<kFp8>(products, weights.at(byte), input.at(byte), byte > 0);
  }

  /// A token's four products are those of two weight rows with the input's two codes.
  __device__ static void add_scaled(float2& sums, const float* products, float scale) {
    sums.x += (kFp8 ? products[0] + products[1] : products[0]) * scale;
    sums.y += (kFp8 ? products[2] + products[3] : products[2]) * scale;
  }

  __device__ void await_piece(int round) {
    WarpPipelines::shared().full[round][warp_].wait(parities_ >> round & 1, abort_flag_);
    parities_ ^= 1 << round;
  }

  __device__ void multiply(float2 (&sums)[kLaneTokens], int round, int step) requires(kMicroscaled) {
    await_piece(round);
    pieces_.multiply(sums, pieces_.dequantize(round, 0), round, step);
  }

  __device__ void multiply(float2 (&sums)[kLaneTokens], int round, int step) requires(!kMicroscaled) {
    const bool has_step = step < tiles_.steps;
    if (has_step) await_piece(round);
    float products[4 * kMaxTokens];
    fence_registers(products);
    wgmma_fence();
    issue(products, round, step);
    wgmma_commit();
    const float weight_scale = kFp8 ? WarpPipelines::shared().scales[round][warp_] : 1;
    const float* input_scales = layout_.input_scales(step);
    float scale = kFp8 ? weight_scale * input_scales[0] : 1;
    wgmma_wait<0>();
    fence_registers(products);
    if (!has_step) return;
#pragma unroll
    for (int token = 0; token < kMaxTokens; ++token) {
      if (token >= tokens()) break;
      if (kFp8 && token > 0) scale = weight_scale * input_scales[token];
      add_scaled(sums[token], products + 4 * token, scale);
    }
  }

  __device__ void multiply_and_scale(float2 (&sums)[kLaneTokens], int round, int tile, int step) {
    const Piece piece = piece_at_(tile, min(step, tiles_.steps - 1));
    const int row = piece.tile * kTileRows + threadIdx.x % kWarp / 4;
    const float2 scales{piece.weights.channel_scale<kFormat>(piece.matrix, row),
                        piece.weights.channel_scale<kFormat>(piece.matrix, row + 8)};
    float2 own[kLaneTokens] = {};
    multiply(own, round, step);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i)
      sums[i] = {sums[i].x + own[i].x * scales.x, sums[i].y + own[i].y * scales.y};
  }

  /// Only the lanes that have this warp's columns hold sums.
  __device__ void keep(float2 sums, int token, int tile) const {
    if (threadIdx.x % 4 == (warp_ & 3))
      reinterpret_cast<float2*>(layout_.sums(token, tile))[threadIdx.x / 4] = sums;
  }

  __device__ void keep(const float2 (&sums)[kLaneTokens], int tile) const {
#pragma unroll
    for (int i = 0; i < kLaneTokens && i < kMaxTokens; ++i) {
      if constexpr (kMicroscaled) {
        const int token = threadIdx.x % 4 * 2 + i;
        if (token < tokens())
          reinterpret_cast<float2*>(layout_.sums(token, tile))[own_step() * 8 + threadIdx.x % kWarp / 4] =
              sums[i];
      } else {
        if (i >= tokens()) break;
        keep(sums[i], i, tile);
      }
    }
  }

  __device__ void finish_batch(int first_tile, int count, const auto& finish) const {
    constexpr unsigned kTokenWarps = kMaxBatch / 2;
    __syncthreads();
    const int tile = threadIdx.x / kTileRows % kMaxBatch;
    if (warp_ / kTokenWarps < tokens() && static_cast<int>(warp_ % kTokenWarps * 2) < count)
      finish(add_up(warp_ / kTokenWarps, first_tile, tile, tile < count));
  }

  // Half a warp takes a tile.
  __device__ Sum add_up(int token, int first_tile, int tile, bool exists) const {
    const float* parts = layout_.sums(token, exists ? tile : 0) + threadIdx.x % kTileRows;
    float totals[4] = {parts[0], parts[kTileRows], parts[2 * kTileRows], parts[3 * kTileRows]};
#pragma unroll
    for (int part = 4; part < kWarps; ++part) {
      if (part < kWarps / 2 || tiles_at_once() == 1) totals[part % 4] += parts[part * kTileRows];
    }
    return {.exists = exists,
            .tile = first_tile + tile,
            .token = token,
            .row = static_cast<int>(threadIdx.x % 2 * 8 + threadIdx.x % kTileRows / 2),
            .value = (totals[0] + totals[1]) + (totals[2] + totals[3])};
  }

  const Layout& layout_;
  Tiles tiles_;
  const PieceAt& piece_at_;
  volatile int* abort_flag_;
  int warp_ = uniform(threadIdx.x / kWarp);
  MicroscaledPieces<kFormat> pieces_{layout_, warp_, tokens()};
  bool is_ahead_ = false;
  typename MicroscaledPieces<kFormat>::Operands ahead_;
  int next_tile_;
  int next_step_ = own_step();
  uint32_t parities_ = 0;     // A bit for each round of the ring.
  float scales_[kMaxRounds];  // Valid only with a full ring.
};

}  // namespace shunter::cuda::gemv
