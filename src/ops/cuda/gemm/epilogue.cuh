#pragma once

#include "device/cuda/rows.cuh"
#include "ops/cuda/gemm/kernels.h"

// The epilogue of every GEMM, GEMV and fused MoE kernel. An accumulator goes through its `Channel`, then with
// its partner through `activate` if the op is gated, and then through a store. A kernel decides only which
// thread holds which element.
namespace shunter::cuda::epilogue {

/// Turns an accumulator into the linear layer's result for one output channel, which is one weight row.
struct Channel {
  float scale = 1;

  /// `scale` is the caller's own factor. `kRowScales` says whether the weights may have any.
  template <bool kRowScales>
  __device__ static Channel of(const GemmArgs& g, bool is_up, int expert, int column, float scale = 1) {
    return {kRowScales ? scale * g.row_scale(is_up, expert, column) : scale};
  }
  __device__ float operator()(float accumulator) const { return accumulator * scale; }
};

__device__ inline float activate(float gate, float up) { return swiglu(gate, up); }

/// Applies `Gemm::swiglu_limit`. It changes no finite value if the limit is infinite.
__device__ inline void clamp(float& gate, float& up, float limit) {
  float bounded;  // The smaller magnitude, with the sign of `up`.
  asm("min.xorsign.abs.f32 %0, %1, %2;" : "=f"(bounded) : "f"(up), "f"(limit));
  up = bounded + nan_unless_finite(up);
  gate = fminf(gate, limit) + nan_unless_finite(gate);
}

__device__ inline float activate(float gate, float up, float limit) {
  clamp(gate, up, limit);
  return activate(gate, up);
}

/// The output row that grouped row `first_row + row` is scattered to, or -1 if `row` is past `row_count`.
__device__ inline int scatter_row(const GemmArgs& g, int row, int row_count, int first_row = 0) {
  return row < row_count ? g.output_row(first_row + row) : -1;
}

/// Stores a value as F32 or BF16, or adds it to the BF16 residual stream. The references keep kernel
/// parameters from being loaded before the branch that needs them.
__device__ void store_value(void* const& rows, bool is_f32, const bool& adds, auto index, float value) {
  if (is_f32) {
    static_cast<float*>(rows)[index] = value;
  } else if (adds) {
    // An element has one writer, so the atomic only saves waiting for its old value. Its neighbour gains -0.
    asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" ::"l"(static_cast<uint32_t*>(rows) + index / 2),
                 "r"(index % 2 == 0 ? pack_bf16(value, -0.0F) : pack_bf16(-0.0F, value))
                 : "memory");
  } else {
    static_cast<Bf16*>(rows)[index] = __float2bfloat16(value);
  }
}

/// `GemvOutput`, as kernels take it.
struct Output {
  void* rows;
  int width = 0;
  bool is_f32 = false;
  bool adds = false;
  float scale = 1;

  static Output of(const GemvOutput& out) {
    return {out.rows.data(), out.rows ? static_cast<int>(out.rows.size(1)) : 0,
            out.rows.dtype() == DType::kF32, out.adds, out.scale};
  }
  __device__ void store(auto index, float result) const {
    store_value(rows, is_f32, adds, index, result * scale);
  }
};

/// Stores one result as F32 or BF16. `index` is row * N + column.
__device__ inline void store(const GemmArgs& g, int64_t index, float result) {
  store_value(g.out, g.out_type == DType::kF32, /*adds=*/false, index, result);
}

/// Stores the results of an even `column` below N and of the next, as F32 or BF16.
__device__ inline void store(const GemmArgs& g, int64_t index, int column, float first, float second) {
  if (g.out_type == DType::kBF16 && g.n % 2 == 0) {
    static_cast<uint32_t*>(g.out)[index / 2] = pack_bf16(first, second);
  } else {
    store(g, index, first);
    if (column + 1 < g.n) store(g, index + 1, second);
  }
}

/// The FP8 quantisation of kScaleBlock results of one row, which `kLanes` neighbouring lanes hold.
template <int kLanes>
struct Fp8Block {
  float scale;

  /// Whole warps call it, each lane with the largest magnitude among its results.
  __device__ explicit Fp8Block(float lane_peak) : scale(fp8_scale_for(lanes_max<kLanes>(lane_peak))) {}
  __device__ uint16_t quantize(float low, float high) const {
    const float inverse = __frcp_rn(scale);
    return pack_fp8(low * inverse, high * inverse);
  }
  __device__ void store_scale(const GemmArgs& g, int64_t row, int column) const {
    g.out_scales[row * ceil_div(g.n, kScaleBlock) + column / kScaleBlock] = scale;
  }
};

/// Stores four results in any type, for any N. A whole warp calls it, with a block of kScaleBlock columns.
__device__ inline void store(const GemmArgs& g, int64_t row, int column, const float (&results)[4]) {
  const int64_t index = row * g.n + column;
  if (g.out_type == DType::kFP8) {
    float peak = 0;
    for (const float result : results) peak = fmaxf(peak, fabsf(result));
    const Fp8Block<kWarp> block(peak);
    if (threadIdx.x % kWarp == 0) block.store_scale(g, row, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {  // Dividing rounds as the CPU does, where `quantize` uses the reciprocal.
      if (column + i < g.n) static_cast<Fp8*>(g.out)[index + i] = pack_fp8(results[i] / block.scale, 0);
    }
  } else if (g.out_type == DType::kBF16 && g.n % 4 == 0) {
    if (column >= g.n) return;
    static_cast<uint2*>(g.out)[index / 4] = {pack_bf16(results[0], results[1]),
                                             pack_bf16(results[2], results[3])};
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < g.n) store(g, index + i, results[i]);
    }
  }
}

/// Stores eight results in any type, or nothing if `row` is -1. N is a multiple of 8. Whole warps call it,
/// with consecutive columns.
__device__ inline void store(const GemmArgs& g, int64_t row, int column, const Float8& results) {
  if (row < 0) column = g.n;
  if (g.out_type == DType::kFP8) {
    Fp8Rows{static_cast<Fp8*>(g.out), g.out_scales, g.n}.store(row, column, results);
  } else if (column < g.n && g.out_type == DType::kBF16) {
    store_rounded(static_cast<Bf16*>(g.out) + row * g.n + column, results);
  } else if (column < g.n) {
    auto* out = reinterpret_cast<float4*>(static_cast<float*>(g.out) + row * g.n + column);
    out[0] = {results.at[0], results.at[1], results.at[2], results.at[3]};
    out[1] = {results.at[4], results.at[5], results.at[6], results.at[7]};
  }
}

}  // namespace shunter::cuda::epilogue
