// Gated DeltaNet's decode, in one kernel. A block takes one value head of one span.
//
// Its time goes to the matrices' bytes, so a token's update is left pending, and a matrix is written back
// only when several have gathered. Until then S is never formed. S x follows from the stored matrix times x,
// since each update turns S x into decay * S x + delta * (key . x).

#include "ops/cuda/gdn/gdn.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

namespace shunter::cuda {
namespace {

using namespace gdn;

constexpr int kMaxPending = GdnState::kMaxPending;
constexpr int kLaneChannels = kDim / kWarp;
constexpr int kRowLanes = 8;  // The lanes that share a row of a matrix.
constexpr int kThreadRows = 4;
constexpr int kThreadQuads = kQuads / kRowLanes;
constexpr int kSmThreads = 512;  // With 128 registers each.
constexpr int kUpdateVectors = sizeof(Update) / sizeof(uint4);

/// Something's products with a token's key and with its query.
struct alignas(8) Products {
  float key;
  float query;
};

template <int kTokens>
struct Shared {
  Update updates[kMaxPending + kTokens];  // Those that were pending, and then those of the span's tokens.
  uint4 inputs[kParts][kPastTaps + kTokens][kHeadVectors];
  float4 queries[kTokens][kQuads];
  float4 values[kTokens][kQuads];  // S q then takes their place.
  uint4 gates[kTokens][kHeadVectors];
  float4 norm[kQuads];
  float a_and_b[2][kTokens];
  Products of_rows[kTokens][kDim];
  Products of_keys[kTokens][kMaxPending + kTokens];
  float betas[kTokens];
  Span successor;  // The span of the block that is likely to take this one's place.
};

/// What one block works on.
struct Task {
  Span span;
  int key_head;
  int head;
  int first_token;
};

// A warp covers a head of activations with four channels in each lane.
__device__ uint2 load_lane(const Bf16* head) {
  return reinterpret_cast<const uint2*>(head)[threadIdx.x % kWarp];
}

__device__ float4 quad_of(uint2 pairs) {
  const float2 low = to_f32(pairs.x);
  const float2 high = to_f32(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ float4 scaled(float4 v, float factor) {
  return {v.x * factor, v.y * factor, v.z * factor, v.w * factor};
}

/// A warp's output for one token and head, from S q.
__device__ float4 gated_norm(float4 readout, uint2 packed_gates, float4 weights, float epsilon) {
  const float4 unit = scaled(readout, norm_factor(lanes_sum(dot(readout, readout)) / kDim + epsilon));
  const float4 gates = quad_of(packed_gates);
  return {silu(gates.x) * (unit.x * weights.x), silu(gates.y) * (unit.y * weights.y),
          silu(gates.z) * (unit.z * weights.z), silu(gates.w) * (unit.w * weights.w)};
}

__device__ void store_output(const Arguments& a, int token, int head, float4 v) {
  const int lane = threadIdx.x % kWarp;
  if (a.fp8_out.scales == nullptr) {
    reinterpret_cast<uint2*>(a.out[token] + head * kDim)[lane] = {pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)};
    return;
  }
  const float scale =
      fp8_scale_for(lanes_max(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)))));
  const float4 codes = scaled(v, 1 / scale);
  const int run = token * a.value_heads + head;
  reinterpret_cast<ushort2*>(a.fp8_out.codes)[run * kWarp + lane] = {pack_fp8(codes.x, codes.y),
                                                                     pack_fp8(codes.z, codes.w)};
  if (lane == 0) a.fp8_out.scales[run] = scale;
}

/// A warp's causal convolution of the queries, the keys or the values, with its SiLU and L2 norm.
template <int kTokens>
class Convolution {
 public:
  Convolution() = default;
  /// Starts to load all that does not come from this step.
  __device__ Convolution(const Arguments& a, const Task& task, int part, Shared<kTokens>& shared)
      : part_(part),
        head_(part == kValue ? task.head : task.key_head),
        first_entry_(static_cast<unsigned>(start_of(task.span)) % a.ring_size),
        inputs_(shared.inputs[part]) {
    const int lane = threadIdx.x % kWarp;
    const float4* const taps = a.conv_weight + a.qkv_head(part, head_) * kDim + lane * kLaneChannels;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) taps_[i] = taps[i];
    for_vectors(-kPastTaps, 0, [&](uint4& staged, int token, int vector) {
      cp_async(shared_address(&staged), in_ring(a, source_row(task.span), token), vector,
               start_of(task.span) + token >= 0);
    });
  }

  __device__ void fetch_tokens(const Arguments& a, const Task& task, int width) const {
    for_vectors(0, width, [&](uint4& staged, int token, int vector) {
      const Bf16* const from = a.inputs[part_][task.first_token + token] + head_ * kDim;
      cp_async(shared_address(&staged), reinterpret_cast<const uint4*>(from), vector, true);
    });
  }

  /// Other blocks may still be reading the ring, but at other positions or in another row.
  __device__ void save_conv_state(const Arguments& a, const Task& task, int width) const {
    if (part_ != kValue && blockIdx.x != 0) return;
    const int first = source_row(task.span) == task.span.slot ? 0 : -min(kPastTaps, start_of(task.span));
    for_vectors(first, width, [&](uint4& staged, int token, int vector) {
      in_ring(a, task.span.slot, token)[vector] = staged;
    });
  }

  __device__ float4 operator()(int token) const {
    float4 in[kConvWidth];
#pragma unroll
    for (int tap = 0; tap < kConvWidth; ++tap)
      in[tap] = quad_of(load_lane(reinterpret_cast<const Bf16*>(inputs_[token + tap])));
    const float4 out{silu(dot(taps_[0], {in[0].x, in[1].x, in[2].x, in[3].x})),
                     silu(dot(taps_[1], {in[0].y, in[1].y, in[2].y, in[3].y})),
                     silu(dot(taps_[2], {in[0].z, in[1].z, in[2].z, in[3].z})),
                     silu(dot(taps_[3], {in[0].w, in[1].w, in[2].w, in[3].w}))};
    return part_ == kValue ? out : scaled(out, l2_factor(lanes_sum(dot(out, out)), part_));
  }

 private:
  /// Calls `visit(staged, token, vector)` for this lane's share. Tokens count from the span's first.
  __device__ void for_vectors(int first, int end, const auto& visit) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int token = first + lane / kHeadVectors; token < end; token += kWarp / kHeadVectors)
      visit(inputs_[kPastTaps + token][lane % kHeadVectors], token, lane % kHeadVectors);
  }

  __device__ uint4* in_ring(const Arguments& a, int row, int token) const {
    const int entry = first_entry_ + token;
    const int wrapped = entry < 0 ? entry + a.ring_size : entry >= a.ring_size ? entry - a.ring_size : entry;
    return reinterpret_cast<uint4*>(a.in_ring(row, wrapped, a.qkv_head(part_, head_)));
  }

  int part_;
  int head_;
  int first_entry_;
  uint4 (*inputs_)[kHeadVectors];
  float4 taps_[kLaneChannels];
};

/// One warp starts to load the tokens' gates, and lane i token i's a and b.
template <int kTokens>
__device__ void fetch_gates(const Arguments& a, const Task& task, int width, Shared<kTokens>& shared) {
  const int lane = threadIdx.x % kWarp;
  if (lane < width) {
    cp_async(shared_address(&shared.a_and_b[0][lane]), a.proj_a[task.first_token + lane] + task.head);
    cp_async(shared_address(&shared.a_and_b[1][lane]), a.proj_b[task.first_token + lane] + task.head);
  }
#pragma unroll 1
  for (int i = lane / kHeadVectors; i < width; i += kWarp / kHeadVectors) {
    cp_async(shared_address(&shared.gates[i][lane % kHeadVectors]),
             reinterpret_cast<const uint4*>(a.gates[task.first_token + i] + task.head * kDim),
             lane % kHeadVectors, true);
  }
}

/// A thread's share of a matrix: four rows in a run, and of those every kRowLanes-th four columns.
class MatrixShare {
 public:
  __device__ static int first_quad() { return threadIdx.x % kRowLanes; }

  /// Takes up rows 4 * row_quad and on. A null `matrix` is all zeros.
  __device__ void load(const float* matrix, int row_quad) {
    row_quad_ = row_quad;
    if (matrix == nullptr) return for_each([](float4& quad, int, int) { quad = {}; });
    const float* const first = matrix + first_element();
    for_each([&](float4& quad, int row, int column) {
      const uint4 bits = stream_16_bytes(first + row * kDim + 4 * column);
      quad = {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
              __uint_as_float(bits.w)};
    });
  }

  __device__ void store(float* matrix) {
    float* const first = matrix + first_element();
    for_each([&](float4& quad, int row, int column) {
      *reinterpret_cast<float4*>(first + row * kDim + 4 * column) = quad;
    });
  }

  __device__ void apply(const Update* updates, int count) {
#pragma unroll 1
    for (const Update* update = updates; update < updates + count; ++update) {
      const float decay = update->decay;
      const float4 delta = update->delta[row_quad_];
      const float of_row[] = {delta.x, delta.y, delta.z, delta.w};
      for_each([&](float4& quad, int row, int column) {
        const float4 k = update->key[first_quad() + column];
        quad = {fmaf(of_row[row], k.x, decay * quad.x), fmaf(of_row[row], k.y, decay * quad.y),
                fmaf(of_row[row], k.z, decay * quad.z), fmaf(of_row[row], k.w, decay * quad.w)};
      });
    }
  }

  /// Fills in these rows' entries of `of_rows`.
  __device__ void multiply(const float4* key, const float4* query, Products* of_rows) {
    float sums[2 * kThreadRows] = {};
    for_each([&](float4& quad, int row, int column) {
      sums[2 * row] = dot(quad, key[first_quad() + column], sums[2 * row]);
      sums[2 * row + 1] = dot(quad, query[first_quad() + column], sums[2 * row + 1]);
    });
    // In each round a lane keeps half of its sums and hands over the rest, until it has the total of one.
    static_assert(2 * kThreadRows == kRowLanes);
#pragma unroll
    for (int half = kRowLanes / 2; half > 0; half /= 2) {
      const bool keeps_upper = (threadIdx.x & half) != 0;
#pragma unroll
      for (int i = 0; i < kRowLanes / 2; ++i) {
        if (i >= half) continue;
        const float handed = __shfl_xor_sync(kAllLanes, keeps_upper ? sums[i] : sums[i + half], half);
        sums[i] = (keeps_upper ? sums[i + half] : sums[i]) + handed;
      }
    }
    reinterpret_cast<float*>(of_rows + row_quad_ * kThreadRows)[first_quad()] = sums[0];
  }

 private:
  __device__ int first_element() const { return row_quad_ * kThreadRows * kDim + 4 * first_quad(); }

  /// `row` counts from the thread's first, and `column` counts fours from its first.
  __device__ void for_each(const auto& visit) {
#pragma unroll
    for (int i = 0; i < kThreadQuads; ++i) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) visit(quads_[row][i], row, i * kRowLanes);
    }
  }

  int row_quad_;
  float4 quads_[kThreadRows][kThreadQuads];
};

/// Each kRowLanes lanes multiply one of the first `count` updates' keys by a token's key and query.
template <int kTokens>
__device__ void multiply_keys(Shared<kTokens>& shared, int token, int count) {
  const int update = threadIdx.x / kRowLanes;
  if (static_cast<int>(threadIdx.x / kWarp) * (kWarp / kRowLanes) >= count) return;
  Products sums{};
#pragma unroll
  for (int i = 0; i < kThreadQuads; ++i) {
    const int quad = i * kRowLanes + MatrixShare::first_quad();
    const float4 key = shared.updates[min(update, count - 1)].key[quad];
    sums = {dot(key, shared.updates[count - 1].key[quad], sums.key),
            dot(key, shared.queries[token][quad], sums.query)};
  }
  sums = {lanes_sum<kRowLanes>(sums.key), lanes_sum<kRowLanes>(sums.query)};
  if (update < count && MatrixShare::first_quad() == 0) shared.of_keys[token][update] = sums;
}

/// Thread i finds element i of a token's delta and of its S q. The matrix lacks the updates from `first` to
/// the token's own, which is `own`.
template <int kTokens>
__device__ void absorb(Shared<kTokens>& shared, int token, int first, int own) {
  const auto element = [](float4* vector) -> float& { return reinterpret_cast<float*>(vector)[threadIdx.x]; };
  Products sums = shared.of_rows[token][threadIdx.x];
#pragma unroll 2
  for (int i = first; i < own; ++i) {
    const float decay = shared.updates[i].decay;
    const float delta = element(shared.updates[i].delta);
    const Products of_key = shared.of_keys[token][i];
    sums = {fmaf(delta, of_key.key, decay * sums.key), fmaf(delta, of_key.query, decay * sums.query)};
  }
  const float decay = shared.updates[own].decay;
  const float delta = shared.betas[token] * fmaf(-decay, sums.key, element(shared.values[token]));
  element(shared.updates[own].delta) = delta;
  element(shared.values[token]) = fmaf(delta, shared.of_keys[token][own].query, decay * sums.query);
}

/// Without drafts, a head writes back in the steps in which this is kMaxPending - 1. Heads take turns, so
/// that every step moves the same bytes.
__device__ int phase_of(const Task& task) {
  return static_cast<unsigned>(start_of(task.span) + task.head) % kMaxPending;
}

/// Keeps memory busy from the end of one block's loads to the start of the next one's.
__device__ void prefetch_first_pass(const Arguments& a, const Span& span, int head) {
  if (start_of(span) <= 0) return;
  prefetch_to_l2(a.matrix(source_row(span), head), kDim * kDim / 2 * sizeof(float));
  prefetch_to_l2(&a.pending(source_row(span), head), offsetof(Pending, updates));
}

// Blocks: x over the value heads of a group, y over key heads, z over spans. A block of 256 threads holds the
// whole matrix, and one of 128 takes it in two passes. A span has at most kTokens tokens.
template <int kThreads, int kTokens>
__global__ void __launch_bounds__(kThreads, kSmThreads / kThreads)
    gdn_decode_kernel(const __grid_constant__ Arguments a, int spans_at_once) {
  constexpr int kWarps = kThreads / kWarp;
  constexpr int kRowQuadsAtOnce = kThreads / kRowLanes;
  constexpr int kPasses = kDim / kThreadRows / kRowQuadsAtOnce;
  static_assert(kWarps > kParts && kThreads >= kDim && kRowQuadsAtOnce >= kMaxPending + kTokens);
  __shared__ Shared<kTokens> shared;
  const Span span = a.spans[blockIdx.z];
  const Task task{span, static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x),
                  span.first_token - a.skipped_tokens};
  const int warp = uniform(threadIdx.x / kWarp);
  const int lane = threadIdx.x % kWarp;
  const int width = kTokens == 1 ? 1 : span.token_count;
  if (span.length == 0) {
    pdl_wait();
    for (int i = warp; i < width; i += kWarps) store_output(a, task.first_token + i, task.head, {});
    return;
  }

  // The state loads before the PDL wait. The small loads go first, so that the convolution need not wait for
  // the matrix.
  const Pending& pending = a.pending(source_row(span), task.head);
  const float* const source = start_of(span) > 0 ? a.matrix(source_row(span), task.head) : nullptr;
  int folded = source != nullptr ? pending.folded : 0;
  const bool has_successor = kPasses > 1 && static_cast<int>(blockIdx.z) + spans_at_once < a.span_count;
  Convolution<kTokens> convolve;
  Gating gating;
  if (warp < kParts) {
    convolve = {a, task, warp, shared};
  } else if (warp == kParts) {
    gating = a.gating(task.head);
    cp_async(shared_address(&shared.norm[lane]), reinterpret_cast<const uint4*>(a.norm), lane, true);
    if (has_successor && lane < kWords<Span>) {
      cp_async(shared_address(&shared.successor) + lane * sizeof(float),
               reinterpret_cast<const float*>(a.spans + blockIdx.z + spans_at_once) + lane);
    }
    const int likely = kTokens == 1 ? phase_of(task) + 1 : kMaxPending;
    if (lane == 0 && source != nullptr) prefetch_to_l2(pending.updates, likely * sizeof(Update));
  }
  MatrixShare matrix;
  matrix.load(source, threadIdx.x / kRowLanes);
  asm volatile("" : "+r"(folded));  // Otherwise the matrix's loads would wait for this one.
  const int waiting = start_of(span) - folded;
  const auto fetch_updates = [&] {
#pragma unroll 1
    for (int i = threadIdx.x; i < waiting * kUpdateVectors; i += kThreads)
      cp_async(shared_address(shared.updates) + i * sizeof(uint4),
               reinterpret_cast<const uint4*>(pending.updates), i, true);
  };
  const bool is_due = kTokens == 1 && phase_of(task) == kMaxPending - 1;
  const bool writes_back = is_due || !continues_slot(span) || waiting + width > kMaxPending;
  if constexpr (kPasses == 1) {
    fetch_updates();
    if (writes_back) {
      cp_async_wait_all();
      __syncthreads();
      matrix.apply(shared.updates, waiting);
    }
  }
  pdl_wait();

  if (warp < kParts) convolve.fetch_tokens(a, task, width);
  if (warp == kParts) fetch_gates(a, task, width, shared);
  cp_async_wait_all();
  if constexpr (kPasses > 1) fetch_updates();
  Update* const own = shared.updates + waiting;
  if (warp < kParts) {
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < width; ++i)
      (warp == kQuery ? shared.queries[i] : warp == kKey ? own[i].key : shared.values[i])[lane] = convolve(i);
    convolve.save_conv_state(a, task, width);
  } else if (warp == kParts && lane < width) {
    const DecayBeta scalars = gating(shared.a_and_b[0][lane], shared.a_and_b[1][lane]);
    own[lane].decay = fast_exp2(scalars.log2_decay);
    shared.betas[lane] = scalars.beta;
  }
  cp_async_wait_all();
  __syncthreads();

#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) {
    if (writes_back) {
      if constexpr (kPasses > 1) matrix.apply(shared.updates, waiting);
      matrix.store(a.matrix(span.slot, task.head));
    }
#pragma unroll 1
    for (int i = 0; i < width; ++i) matrix.multiply(own[i].key, shared.queries[i], shared.of_rows[i]);
    if (pass + 1 < kPasses) matrix.load(source, (pass + 1) * kRowQuadsAtOnce + threadIdx.x / kRowLanes);
    if (pass > 0) continue;
#pragma unroll 1
    for (int i = 0; i < width; ++i) multiply_keys(shared, i, waiting + i + 1);
  }
  if (has_successor && threadIdx.x == kParts * kWarp) prefetch_first_pass(a, shared.successor, task.head);
  __syncthreads();

  if (threadIdx.x < kDim) {
#pragma unroll 1
    for (int i = 0; i < width; ++i) absorb(shared, i, writes_back ? waiting : 0, waiting + i);
  }
  __syncthreads();

#pragma unroll 1
  for (int i = warp; i < width; i += kWarps) {
    const uint2 gates = load_lane(reinterpret_cast<const Bf16*>(shared.gates[i]));
    store_output(a, task.first_token + i, task.head,
                 gated_norm(shared.values[i][lane], gates, shared.norm[lane], a.epsilon));
  }
  // Threads count from the last here, since the first warps have the outputs to write.
  const int kept = writes_back ? 0 : waiting;
  Pending& left = a.pending(span.slot, task.head);
#pragma unroll 1
  for (int i = kThreads - 1 - threadIdx.x; i < width * kUpdateVectors; i += kThreads)
    reinterpret_cast<uint4*>(left.updates + kept)[i] = reinterpret_cast<const uint4*>(own)[i];
  if (threadIdx.x == kThreads - 1) left.folded = start_of(span) - kept;
}

template <int kThreads>
void launch_decode(const Queue& queue, const Arguments& a, int width) {
  launch(queue, width == 1 ? gdn_decode_kernel<kThreads, 1> : gdn_decode_kernel<kThreads, kMaxDrafts + 1>,
         {.blocks = dim3(a.group, a.key_heads, a.span_count), .threads = kThreads}, a,
         ceil_div(kSmThreads / kThreads * queue.sm_count, a.value_heads));
}

}  // namespace

void gdn_decode(const Queue& queue, const GatedDeltaRule& op) {
  const auto a = Arguments::of(op, 0, op.batch.decode_count);
  // A large block finishes sooner, but small ones hide each other's latency. Both give the same bits.
  if (a.value_heads * a.span_count <= queue.sm_count) {
    launch_decode<256>(queue, a, op.batch.decode_width);
  } else {
    launch_decode<128>(queue, a, op.batch.decode_width);
  }
}

}  // namespace shunter::cuda
