#pragma once

#include "ops/cuda/gemm/sm90/sm90_gemv_layout.cuh"

// How the fused GEMV and MoE kernels stage their input in shared memory.
namespace shunter::cuda::gemv {

/// Stages eight values, if they are within the `width`. Whole warps call it, with consecutive columns.
///
/// For FP8 weights a value becomes two codes, the nearest one and what that misses by. Together they are
/// about as precise as BF16, and the tensor cores have the columns to spare.
template <Format kFormat>
__device__ void stage_vector(const Layout& layout, int token, uint32_t column, int width,
                             const Float8& values) {
  if (is_microscaled(kFormat)) {
    if (column < width)
      store_16_bytes(layout.microscaled_input<kFormat>(column / Float8::kSize, token), pack(values));
    return;
  }
  constexpr bool kFp8 = kFormat == Format::kBlockFp8;
  const uint32_t byte = kFp8 ? column : column * sizeof(Bf16);
  const uint32_t step = byte / kStepBytes;
  uint8_t* const quad = layout.input(step, token) + byte % 16;
  const auto place = [&](uint32_t row) {
    return quad + row * kStepBytes + (byte % kStepBytes / 16 ^ row) * 16;
  };
  if constexpr (kFp8) {
    constexpr uint32_t kExponent = 1U << 23;
    float peak = 0x1p-100F;
    for (float value : values.at) peak = fmaxf(peak, fabsf(value));
    // The scale is a power of two, which leaves the peak between 128 and 256.
    const uint32_t scale = (__float_as_uint(peak) & 0xFF * kExponent) - 7 * kExponent;
    const bool is_low = threadIdx.x % kWarp < kScaleBlock / Float8::kSize;
    const uint32_t of_halves[] = {__reduce_max_sync(kAllLanes, is_low ? scale : 0),
                                  __reduce_max_sync(kAllLanes, is_low ? 0 : scale)};
    const uint32_t largest = is_low ? of_halves[0] : of_halves[1];
    const float inverse = __uint_as_float(254 * kExponent - largest);
    uint32_t codes[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __half2 pair = __floats2half2_rn(values.at[2 * i] * inverse, values.at[2 * i + 1] * inverse);
      const auto nearest = __nv_cvt_halfraw2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
      const __half2 missed = __hsub2(pair, __nv_cvt_fp8x2_to_halfraw2(nearest, __NV_E4M3));
      codes[0][i] = nearest;
      codes[1][i] = __nv_cvt_halfraw2_to_fp8x2(missed, __NV_SATFINITE, __NV_E4M3);
    }
    if (column >= width) return;
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      const uint32_t* own = codes[term];
      *reinterpret_cast<uint2*>(place(step % 4 * 2 + term)) = {__byte_perm(own[0], own[1], 0x5410),
                                                               __byte_perm(own[2], own[3], 0x5410)};
    }
    if (byte % kStepBytes == 0) layout.input_scales(step)[token] = __uint_as_float(largest);
  } else if (column < width) {
    store_16_bytes(place(step % 4 * 2), pack(values));
  }
}

struct InputRows {
  const Bf16* values;
  const float* norm;
  float epsilon;
  int width;

  static InputRows of(const GemvInput& input) {
    return {input.rows.data<Bf16>(), input.norm.data<float>(), input.epsilon, extent(input.rows, 1)};
  }
};

/// Calls `visit(token, column, values)` for this thread's share of the rows, loading one iteration ahead.
/// Whole warps call it, and lanes past the rows' end get zeros. `meanwhile()` runs during the first load.
__device__ void for_vectors(const Bf16* rows, int tokens, int width, const auto& meanwhile,
                            const auto& visit) {
  constexpr int kPass = kThreads * Float8::kSize;
  const auto load = [&](int token, int column) {
    return column < width ? stream_16_bytes(rows + (token * width + column)) : uint4{};
  };
  const int lane_column = threadIdx.x % kWarp * Float8::kSize;
  int column = uniform(threadIdx.x / kWarp) * kWarp * Float8::kSize;
  int token = 0;
  uint4 loaded = load(0, column + lane_column);
  meanwhile();
#pragma unroll 1
  while (column < width) {
    const bool is_last = token + 1 == tokens;
    const int next_token = is_last ? 0 : token + 1;
    const int next_column = is_last ? column + kPass : column;
    const uint4 next = load(next_token, next_column + lane_column);
    visit(token, column + lane_column, unpack(loaded));
    loaded = next;
    token = next_token;
    column = next_column;
  }
}

template <Format kFormat>
__device__ void stage_input(const Layout& layout, const Bf16* rows, int tokens, int width,
                            const auto& meanwhile) {
  for_vectors(rows, tokens, width, meanwhile, [&](int token, int column, const Float8& values) {
    stage_vector<kFormat>(layout, token, column, width, values);
  });
}

/// Stages each row times the norm's weight. The rest of the norm is one factor, which the epilogue applies.
/// With `kGated` it also finds each row's dot product with the shared expert's `gate`.
template <Format kFormat, bool kGated = false>
class NormedInput {
 public:
  /// It reads only weights, so it may run before the PDL wait.
  __device__ explicit NormedInput(const InputRows& rows, const float* gate = nullptr)
      : rows_(rows), gate_(gate) {
    if (threadIdx.x % kWarp < kMaxGemvTokens) {
      for (auto& totals : shared()) totals[threadIdx.x % kWarp][threadIdx.x / kWarp] = 0;
    }
    __syncwarp();
    load_weights(threadIdx.x * Float8::kSize);
  }

  __device__ void stage(const Layout& layout, int tokens) {
    const auto nothing = [] {};
    for_vectors(rows_.values, tokens, rows_.width, nothing, [&](int token, int column, Float8 values) {
      if (token == 0 && column >= kThreads * Float8::kSize) load_weights(column);
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < Float8::kSize; ++i) {
        sums[0] += values.at[i] * values.at[i];
        values.at[i] *= gains_.at[i];
        sums[1] += values.at[i] * gate_weights_.at[i];
      }
      stage_vector<kFormat>(layout, token, column, rows_.width, values);
#pragma unroll
      for (int which = 0; which < (kGated ? 2 : 1); ++which) {
        const float sum = lanes_sum(sums[which]);
        if (threadIdx.x % kWarp == 0) shared()[which][token][threadIdx.x / kWarp] += sum;
      }
    });
  }

  /// The norm's factor for a token. This and `gate_logit` are valid once the block has synchronised.
  __device__ float factor(int token) const {
    return rows_.norm == nullptr ? 1 : norm_factor(__fdividef(total(0, token), rows_.width) + rows_.epsilon);
  }
  /// The result must still be multiplied by `factor`.
  __device__ float gate_logit(int token) const { return total(1, token); }

 private:
  using Totals = float[kGated ? 2 : 1][kMaxGemvTokens][kWarps];
  __device__ static Totals& shared() {
    __shared__ __align__(16) Totals totals;
    return totals;
  }

  __device__ static float total(int which, int token) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps / 4; ++i) {
      const float4 four = reinterpret_cast<const float4*>(shared()[which][token])[i];
      sum += (four.x + four.y) + (four.z + four.w);
    }
    return sum;
  }

  __device__ void load_weights(int column) {
    if (rows_.norm != nullptr && column < rows_.width) gains_ = load8(rows_.norm + column);
    if (kGated && gate_ != nullptr && column < rows_.width) gate_weights_ = load8(gate_ + column);
  }

  const InputRows& rows_;
  const float* gate_;
  Float8 gains_{{1, 1, 1, 1, 1, 1, 1, 1}};
  Float8 gate_weights_{};
};

}  // namespace shunter::cuda::gemv
