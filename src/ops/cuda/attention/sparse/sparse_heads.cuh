#pragma once

#include "ops/cuda/attention/sparse/sparse_tasks.cuh"
#include "ops/cuda/attention/transpose_in_quad.cuh"

// What the sparse attention kernels do to a head before and after its rows: the query's norm and RoPE, the
// sink, the inverse RoPE and the store.
namespace shunter::cuda::sparse {

inline constexpr int kRuns = kChannels / kScaleBlock;  // A run of channels shares an FP8 scale.
inline constexpr int kRopePairs = kRopeChannels / 2;

/// The cosine and the sine for a pair of a token's last channels.
__device__ inline float2 angle_of(const Arguments& a, int token, int pair) {
  const float* cosines = a.rotary + int64_t{token} * kRopeChannels;
  return {cosines[pair], cosines[kRopePairs + pair]};
}

__device__ inline float2 floats_of(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

__device__ inline uint32_t rotated(uint32_t pair, float2 angle) {
  const auto [x, y] = floats_of(pair);
  return pack_bf16(x * angle.x - y * angle.y, y * angle.x + x * angle.y);
}

__device__ inline void rotate_back(float& x, float& y, float2 angle) {
  const float turned_x = x * angle.x + y * angle.y;
  y = y * angle.x - x * angle.y;
  x = turned_x;
}

/// Adds the squares in an A operand to those of the lane's two rows.
__device__ inline void add_squares(float& upper, float& lower, const uint4& operand) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto [x, y] = floats_of(word_of(operand, i));
    float& squares = i % 2 == 0 ? upper : lower;
    squares = fmaf(y, y, fmaf(x, x, squares));
  }
}

/// A query's norm is applied to its scores instead.
__device__ inline float norm_of(const Arguments& a, float squares) {
  return norm_factor(squares * (1.0F / kChannels) + a.epsilon);
}

/// A head's sink in base 2.
__device__ inline float sink_of(const Arguments& a, int head) {
  return a.sinks != nullptr && head < a.heads ? a.sinks[head] * kLog2E : -INFINITY;
}

/// What turns a head's sums into its result.
__device__ inline float inverse_total(float peak, float total, float sink) {
  return total == 0 ? 0 : __fdividef(1, total + fast_exp2(sink - peak));
}

/// Ends a task's softmax for one head, and returns the factor for its sums. Four lanes call it together.
__device__ inline float end_softmax(const Arguments& a, int partial, int head, float peak, float total) {
  if (partial < 0) return inverse_total(peak, total, sink_of(a, head));
  if (head < a.heads && threadIdx.x % 4 == 0)
    a.schedule.peaks_and_totals[partial * a.heads + head] = {peak, total};
  return 1;
}

/// One run of channels of a warp's 16 heads, in `sums` from `kFirst` on. A lane has heads `head` and
/// `head` + 8, and in each 8 channels those at 2t and 2t + 1.
template <int kFirst, int kCount>
class ResultRun {
 public:
  __device__ ResultRun(float (&sums)[kCount], int head, int run) : sums_(sums), head_(head), run_(run) {}

  __device__ void store(const Arguments& a, int token, int partial) {
    if (partial >= 0) return store_partial(a, partial);
    if (a.rotary != nullptr && run_ == kRuns - 1) {
#pragma unroll
      for (int j = 8; j < 16; ++j) {
        const float2 angle = angle_of(a, token, 4 * (j - 8) + quad_lane());
        for (int which = 0; which < 2; ++which) rotate_back(at(which, j, 0), at(which, j, 1), angle);
      }
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int64_t run = (int64_t{token} * a.heads + head_ + 8 * which) * kRuns + run_;
      const bool is_real = head_ + 8 * which < a.heads;
      a.out_scales != nullptr ? store_fp8(a, which, run, is_real) : store_bf16(a, which, run, is_real);
    }
  }

 private:
  __device__ static int quad_lane() { return threadIdx.x % 4; }
  __device__ float& at(int which, int j, int i) { return sums_[kFirst + 4 * j + 2 * which + i]; }

  __device__ void store_partial(const Arguments& a, int partial) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (head_ + 8 * which >= a.heads) continue;
      float4* to = a.schedule.partial_sums +
                   ((partial * a.heads + head_ + 8 * which) * kRuns + run_) * (kScaleBlock / 4) + quad_lane();
#pragma unroll
      for (int j = 0; j < 16; j += 2)
        __stcg(to + 2 * j, {at(which, j, 0), at(which, j, 1), at(which, j + 1, 0), at(which, j + 1, 1)});
    }
  }

  __device__ void store_bf16(const Arguments& a, int which, int64_t run, bool is_real) {
    uint4* to = static_cast<uint4*>(a.out) + run * (kScaleBlock / 8) + quad_lane();
    const auto packed = [&](int j) { return pack_bf16(at(which, j, 0), at(which, j, 1)); };
#pragma unroll
    for (int j = 0; j < 16; j += 4) {
      const uint4 vector = transpose_in_quad({packed(j), packed(j + 1), packed(j + 2), packed(j + 3)});
      if (is_real) __stcg(to + j, vector);
    }
  }

  __device__ void store_fp8(const Arguments& a, int which, int64_t run, bool is_real) {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) peak = fmaxf(peak, fabsf(at(which, i / 2, i % 2)));
    const float scale = fp8_scale_for(lanes_max<4>(peak));
    const float inverse = __fdividef(1, scale);
    if (is_real && quad_lane() == 0) a.out_scales[run] = scale;
    uint4* to = static_cast<uint4*>(a.out) + run * (kScaleBlock / 16) + quad_lane();
    const auto pair = [&](int j) -> uint32_t {
      return pack_fp8(at(which, j, 0) * inverse, at(which, j, 1) * inverse);
    };
    const auto packed = [&](int j) { return pair(j) | pair(j + 1) << 16; };
#pragma unroll
    for (int j = 0; j < 16; j += 8) {
      // The words' low halves are then the lane's first 8 channels, and their high halves its second 8.
      const uint4 v = transpose_in_quad({packed(j), packed(j + 2), packed(j + 4), packed(j + 6)});
      if (!is_real) continue;
      __stcg(to + j / 2, {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410),
                          __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632)});
    }
  }

  float (&sums_)[kCount];
  int head_;
  int run_;
};

}  // namespace shunter::cuda::sparse
