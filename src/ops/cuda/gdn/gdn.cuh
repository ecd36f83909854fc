#pragma once

#include "device/cuda/rows.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/gdn.h"

// What Gated DeltaNet's kernels share: their arguments, the pending updates and the gates.
//
// `qkv_head` numbers the heads in the C channels: first the queries', then the keys', then the values'.
namespace shunter::cuda::gdn {

inline constexpr int kDim = kGdnHeadDim;
inline constexpr int kPastTaps = kConvWidth - 1;
inline constexpr int kQuads = kDim / 4;
/// The 16-byte vectors in a head of BF16.
inline constexpr int kHeadVectors = kDim / Float8::kSize;

enum Part { kQuery, kKey, kValue, kParts };

template <typename Element>
struct Strided {
  Element* data;
  int stride;

  static Strided of(const Tensor& tensor) {
    return {tensor.data<Element>(), static_cast<int>(tensor.stride(0))};
  }
  __device__ Element* operator[](int row) const { return data + int64_t{row} * stride; }
};

__device__ inline int start_of(const Span& span) { return span.length - span.token_count; }

__device__ inline int source_row(const Span& span) {
  return span.snapshots.from_row != 0 ? span.snapshots.from_row : span.slot;
}

/// One token's change to a matrix: S = decay * S + delta * key^T
struct Update {
  float4 key[kQuads];
  float4 delta[kQuads];
  float decay;
};

/// A head's record in `GdnState::pending`.
struct Pending {
  int folded;
  Update updates[GdnState::kMaxPending];
};
static_assert(sizeof(Pending) == GdnState::pending_words(kDim, kDim) * sizeof(int32_t));

/// Whether the span goes on from the state in its own slot.
__device__ inline bool continues_slot(const Span& span) {
  return start_of(span) > 0 && source_row(span) == span.slot;
}

struct DecayBeta {
  float log2_decay;
  float beta;
};

/// Turns a token's a and b into one head's decay and beta.
struct Gating {
  float a_log;
  float dt_bias;

  __device__ DecayBeta operator()(float a, float b) const {
    // Nothing survives a stronger decay than this, and a floor keeps the sums over a chunk precise.
    constexpr float kLeastLog2Decay = -64;
    const float biased = a + dt_bias;
    const float softplus = fmaxf(biased, 0) + log1pf(expf(-fabsf(biased)));
    const float log2_decay = -kLog2E * expf(a_log) * softplus;
    return {.log2_decay = fmaxf(log2_decay, kLeastLog2Decay),
            .beta = __fdividef(1, 1 + fast_exp2(-kLog2E * b)) + nan_unless_finite(log2_decay)};
  }
};

/// Kernels take it as a `__grid_constant__`, so that they can index `inputs` without a copy.
struct Arguments {
  const Span* spans;
  int span_count;
  int skipped_tokens;
  int key_heads;
  int value_heads;
  int group;  // The value heads that a key head serves.
  Strided<const Bf16> inputs[kParts];
  Strided<const Bf16> gates;
  Strided<const float> proj_b;
  Strided<const float> proj_a;
  const float4* conv_weight;
  const float* a_log;
  const float* dt_bias;
  const float4* norm;
  float epsilon;
  Strided<float> recurrent;
  Strided<Bf16> conv_state;
  int ring_size;
  Pending* all_pending;
  Strided<Bf16> out;
  Fp8Rows fp8_out;  // It takes the place of `out` if it has scales.

  static Arguments of(const GatedDeltaRule& op, int first_span, int span_count) {
    return {.spans = op.batch.spans.data<Span>() + first_span,
            .span_count = span_count,
            .skipped_tokens = op.batch.skipped_tokens,
            .key_heads = extent(op.keys, 1) / kDim,
            .value_heads = extent(op.values, 1) / kDim,
            .group = extent(op.values, 1) / extent(op.keys, 1),
            .inputs = {Strided<const Bf16>::of(op.queries), Strided<const Bf16>::of(op.keys),
                       Strided<const Bf16>::of(op.values)},
            .gates = Strided<const Bf16>::of(op.gates),
            .proj_b = Strided<const float>::of(op.b),
            .proj_a = Strided<const float>::of(op.a),
            .conv_weight = op.conv_weight.data<float4>(),
            .a_log = op.a_log.data<float>(),
            .dt_bias = op.dt_bias.data<float>(),
            .norm = op.norm.data<float4>(),
            .epsilon = op.epsilon,
            .recurrent = Strided<float>::of(op.state.recurrent),
            .conv_state = Strided<Bf16>::of(op.state.conv),
            .ring_size = extent(op.state.conv, 1),
            .all_pending = op.state.pending.data<Pending>(),
            .out = Strided<Bf16>::of(op.out),
            .fp8_out = {op.out.data<Fp8>(), op.out_scales.data<float>(), extent(op.out, 1)}};
  }

  __host__ __device__ int qkv_heads() const { return 2 * key_heads + value_heads; }
  __device__ int qkv_head(int part, int head_of_part) const { return part * key_heads + head_of_part; }

  /// The activation row of a position.
  __device__ int token(const Span& span, int position) const {
    return span.first_token - skipped_tokens + position - start_of(span);
  }
  __device__ float* matrix(int row, int head) const { return recurrent[row] + head * kDim * kDim; }
  __device__ Pending& pending(int row, int head) const { return all_pending[row * value_heads + head]; }
  __device__ Bf16* in_ring(int row, int entry, int qkv_head) const {
    return conv_state[row] + (entry * qkv_heads() + qkv_head) * kDim;
  }

  __device__ Gating gating(int head) const { return {a_log[head], dt_bias[head]}; }
};

__device__ inline float2 to_f32(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

__device__ inline float dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

/// The divisor is at least 1, so this needs none of the range checks that a division has.
__device__ inline float silu(float x) {
  float sigmoid;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + fast_exp2(-kLog2E * x)));
  return x * sigmoid;
}

/// What a query or a key is multiplied by, given the sum of its squares.
__device__ inline float l2_factor(float squares, int part) {
  return norm_factor((squares + 1e-6F) * (part == kQuery ? kDim : 1));
}

}  // namespace shunter::cuda::gdn
