#pragma once

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch/launch.cuh"

// What Gated DeltaNet's kernels share: their arguments, the convolution, the gates and the output's norm.
//
// `qkv_head` numbers the heads in the C channels: first the queries', then the keys', then the values'. A
// warp covers a head with four channels in each lane.
namespace shunter::cuda::gdn {

inline constexpr int kDim = kGdnHeadDim;
inline constexpr int kPastTaps = kConvWidth - 1;
inline constexpr int kLaneChannels = kDim / kWarp;
/// The 16-byte vectors in a head of BF16.
inline constexpr int kHeadVectors = kDim / Float8::kSize;

enum Part { kQuery, kKey, kValue, kParts };

template <typename Element>
struct Strided {
  Element* data;
  int64_t stride;

  static Strided of(const Tensor& tensor) { return {tensor.data<Element>(), tensor.stride(0)}; }
  __device__ Element* operator[](int row) const { return data + row * stride; }
};

__device__ inline int start_of(const Span& span) { return span.length - span.token_count; }

__device__ inline int source_row(const Span& span) {
  return span.snapshots.from_row != 0 ? span.snapshots.from_row : span.slot;
}

struct DecayBeta {
  float log2_decay;
  float beta;
};

/// Turns a token's a and b into one head's decay and beta.
struct Gating {
  float rate;
  float dt_bias;

  __device__ DecayBeta operator()(float a, float b) const {
    // Nothing survives a stronger decay than this, and a floor keeps the sums over a chunk precise.
    constexpr float kLeastLog2Decay = -64;
    const float biased = a + dt_bias;
    const float softplus = fmaxf(biased, 0) + log1pf(expf(-fabsf(biased)));
    const float log2_decay = -kLog2E * rate * softplus;
    return {.log2_decay = fmaxf(log2_decay, kLeastLog2Decay),
            .beta = __fdividef(1, 1 + fast_exp2(-kLog2E * b)) + nan_unless_finite(log2_decay)};
  }
};

struct Arguments {
  const Span* spans;
  int span_count;
  int skipped_tokens;
  int key_heads;
  int value_heads;
  Strided<const Bf16> queries;
  Strided<const Bf16> keys;
  Strided<const Bf16> values;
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
  Strided<Bf16> out;

  static Arguments of(const GatedDeltaRule& op, int first_span, int span_count) {
    return {.spans = op.batch.spans.data<Span>() + first_span,
            .span_count = span_count,
            .skipped_tokens = op.batch.skipped_tokens,
            .key_heads = extent(op.keys, 1) / kDim,
            .value_heads = extent(op.values, 1) / kDim,
            .queries = Strided<const Bf16>::of(op.queries),
            .keys = Strided<const Bf16>::of(op.keys),
            .values = Strided<const Bf16>::of(op.values),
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
            .out = Strided<Bf16>::of(op.out)};
  }

  __host__ __device__ int qkv_heads() const { return 2 * key_heads + value_heads; }
  __device__ int group() const { return value_heads / key_heads; }
  /// The query, key or value head that serves a value head.
  __device__ int qkv_head(int part, int head) const {
    return part * key_heads + (part == kValue ? head : head / group());
  }
  __device__ int part_of(int qkv_head) const { return min(qkv_head / key_heads, int{kValue}); }

  /// The activation row of a position.
  __device__ int token(const Span& span, int position) const {
    return span.first_token - skipped_tokens + position - start_of(span);
  }
  __device__ float* matrix(int row, int head) const { return recurrent[row] + head * kDim * kDim; }
  __device__ Bf16* in_ring(int row, int position, int qkv_head) const {
    return conv_state[row] + (position % ring_size * qkv_heads() + qkv_head) * kDim;
  }
  __device__ const Bf16* in_step(int token, int qkv_head) const {
    if (qkv_head < key_heads) return queries[token] + qkv_head * kDim;
    if (qkv_head < 2 * key_heads) return keys[token] + (qkv_head - key_heads) * kDim;
    return values[token] + (qkv_head - 2 * key_heads) * kDim;
  }
  /// The convolution's input at a position that is not negative.
  __device__ const Bf16* input(const Span& span, int position, int qkv_head) const {
    return position < start_of(span) ? in_ring(source_row(span), position, qkv_head)
                                     : in_step(token(span, position), qkv_head);
  }

  __device__ Gating gating(int head) const { return {expf(a_log[head]), dt_bias[head]}; }
};

__device__ inline uint2 load_lane(const Bf16* head) {
  return reinterpret_cast<const uint2*>(head)[threadIdx.x % kWarp];
}

__device__ inline void store_lane(Bf16* head, float4 values) {
  reinterpret_cast<uint2*>(head)[threadIdx.x % kWarp] = {pack_bf16(values.x, values.y),
                                                         pack_bf16(values.z, values.w)};
}

__device__ inline float2 to_f32(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

__device__ inline float4 to_f32(uint2 pairs) {
  const float2 low = to_f32(pairs.x);
  const float2 high = to_f32(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline float dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

__device__ inline float4 scaled(float4 v, float factor) {
  return {v.x * factor, v.y * factor, v.z * factor, v.w * factor};
}

/// A warp's causal convolution of one head, with its SiLU and L2 norm.
class Convolution {
 public:
  __device__ Convolution(const Arguments& a, int qkv_head) : part_(a.part_of(qkv_head)) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i)
      taps_[i] = a.conv_weight[qkv_head * kDim + threadIdx.x % kWarp * kLaneChannels + i];
  }

  /// A token's query, key or value, from kConvWidth inputs that end with its own.
  __device__ float4 operator()(const uint2* inputs) const {
    const float4 in[] = {to_f32(inputs[0]), to_f32(inputs[1]), to_f32(inputs[2]), to_f32(inputs[3])};
    const float4 out{swiglu(dot(taps_[0], {in[0].x, in[1].x, in[2].x, in[3].x}), 1),
                     swiglu(dot(taps_[1], {in[0].y, in[1].y, in[2].y, in[3].y}), 1),
                     swiglu(dot(taps_[2], {in[0].z, in[1].z, in[2].z, in[3].z}), 1),
                     swiglu(dot(taps_[3], {in[0].w, in[1].w, in[2].w, in[3].w}), 1)};
    if (part_ == kValue) return out;
    return scaled(out, norm_factor((lanes_sum(dot(out, out)) + 1e-6F) * (part_ == kQuery ? kDim : 1)));
  }

 private:
  int part_;
  float4 taps_[kLaneChannels];
};

/// A warp's output for one token and head, from S q.
__device__ inline float4 gated_norm(float4 readout, uint2 packed_gates, float4 weights, float epsilon) {
  const float4 unit = scaled(readout, norm_factor(lanes_sum(dot(readout, readout)) / kDim + epsilon));
  const float4 gates = to_f32(packed_gates);
  return {swiglu(gates.x, unit.x * weights.x), swiglu(gates.y, unit.y * weights.y),
          swiglu(gates.z, unit.z * weights.z), swiglu(gates.w, unit.w * weights.w)};
}

}  // namespace shunter::cuda::gdn
