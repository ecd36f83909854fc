// Gated DeltaNet's decode, in one kernel. A block takes one value head of one span, and holds its recurrent
// state in registers from the one read to the one write.

#include "ops/cuda/gdn/gdn.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

namespace shunter::cuda {
namespace {

using namespace gdn;

constexpr int kMaxTokens = kMaxDrafts + 1;
constexpr int kWarps = kMaxTokens;  // Each writes one token's output.
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlocksPerSm = 2;
constexpr int kConvolvingWarps = kWarps / kParts * kParts;
static_assert(kConvolvingWarps < kWarps, "the next warp finds the decays and betas");
constexpr int kQuads = kDim / 4;
constexpr int kRowLanes = 8;
constexpr int kInputVectors = kParts * kHeadVectors;

/// One token's change to a matrix: S = decay * S + delta * key^T
struct Pending {
  float4 key[kQuads];
  float4 delta[kQuads];
  float decay;
};
static_assert(sizeof(Pending) == GdnState::pending_floats(kDim, kDim) * sizeof(float));

struct Shared {
  uint4 inputs[kPastTaps + kMaxTokens][kInputVectors];
  Pending accepted[kMaxDrafts];
  float4 convolved[kMaxTokens][kParts][kQuads];
  float4 readout[kMaxTokens][kQuads];
  float decays[kMaxTokens];
  float betas[kMaxTokens];
};

/// A thread's share of a matrix: four rows in a run, and of those every kRowLanes-th four columns.
class MatrixShare {
 public:
  /// Which four of a column's elements are this thread's.
  __device__ static int row_quad() { return threadIdx.x / kRowLanes; }
  __device__ static bool leads_its_rows() { return threadIdx.x % kRowLanes == 0; }

  __device__ void load(const float* matrix) {
    for_each([&](float4& quad, int row, int column) {
      const uint4 bits = stream_16_bytes(matrix + offset(row, column));
      quad = {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
              __uint_as_float(bits.w)};
    });
  }

  __device__ void store(float* matrix) {
    for_each([&](float4& quad, int row, int column) {
      *reinterpret_cast<float4*>(matrix + offset(row, column)) = quad;
    });
  }

  /// This thread's rows of S x vector.
  __device__ float4 times(const float4* vector) {
    float sums[kRows] = {};
    for_each([&](float4& quad, int row, int column) { sums[row] = dot(quad, vector[column], sums[row]); });
    return {lanes_sum<kRowLanes>(sums[0]), lanes_sum<kRowLanes>(sums[1]), lanes_sum<kRowLanes>(sums[2]),
            lanes_sum<kRowLanes>(sums[3])};
  }

  __device__ void update(float decay, float4 delta, const float4* key) {
    const float of_row[] = {delta.x, delta.y, delta.z, delta.w};
    for_each([&](float4& quad, int row, int column) {
      const float4 k = key[column];
      quad = {fmaf(of_row[row], k.x, decay * quad.x), fmaf(of_row[row], k.y, decay * quad.y),
              fmaf(of_row[row], k.z, decay * quad.z), fmaf(of_row[row], k.w, decay * quad.w)};
    });
  }

 private:
  static constexpr int kRows = 4;
  static constexpr int kColumns = kQuads / kRowLanes;
  static_assert(kThreads / kRowLanes * kRows == kDim);

  __device__ static int offset(int row, int column) { return (row_quad() * kRows + row) * kDim + 4 * column; }

  /// `row` counts from the thread's first, and `column` counts fours from the matrix's first.
  __device__ void for_each(const auto& visit) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        visit(quads_[row][i], row, i * kRowLanes + threadIdx.x % kRowLanes);
    }
  }

  float4 quads_[kRows][kColumns] = {};
};

/// Calls `visit(staged, position, part, vector)` for this thread's vectors of the inputs from `first` on.
__device__ void for_inputs(Shared& shared, const Span& span, int first, const auto& visit) {
  constexpr int kPositionsAtOnce = kThreads / kInputVectors;
  if (threadIdx.x >= kPositionsAtOnce * kInputVectors) return;
  const int column = threadIdx.x % kInputVectors;
#pragma unroll 1
  for (int position = first + static_cast<int>(threadIdx.x / kInputVectors); position < span.length;
       position += kPositionsAtOnce) {
    visit(shared.inputs[position - start_of(span) + kPastTaps][column], position, column / kHeadVectors,
          column % kHeadVectors);
  }
}

__device__ void fetch_inputs(const Arguments& a, const Span& span, int head, Shared& shared) {
  for_inputs(shared, span, start_of(span) - kPastTaps,
             [&](uint4& staged, int position, int part, int vector) {
               const Bf16* from = a.input(span, max(position, 0), a.qkv_head(part, head));
               cp_async(shared_address(&staged), reinterpret_cast<const uint4*>(from), vector, position >= 0);
             });
}

/// Other blocks may still be reading the ring, but at other positions or in another row.
__device__ void save_conv_state(const Arguments& a, const Span& span, int head, Shared& shared) {
  const int first = max(start_of(span) - (source_row(span) == span.slot ? 0 : kPastTaps), 0);
  const bool leads_group = head % a.group() == 0;
  for_inputs(shared, span, first, [&](uint4& staged, int position, int part, int vector) {
    if (part != kValue && !leads_group) return;
    reinterpret_cast<uint4*>(a.in_ring(span.slot, position, a.qkv_head(part, head)))[vector] = staged;
  });
}

// Blocks: x over value heads, y over spans.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    gdn_decode_kernel(Arguments a, Pending* all_pending, int max_drafts) {
  __shared__ Shared shared;
  const Span span = a.spans[blockIdx.y];
  const int head = blockIdx.x;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int width = span.token_count;
  const int first_token = span.first_token - a.skipped_tokens;
  if (span.length == 0) {
    pdl_wait();
    if (warp < width) store_lane(a.out[first_token + warp] + head * kDim, {});
    return;
  }

  const bool has_past = start_of(span) > 0;
  const float* const source = a.matrix(source_row(span), head);
  Pending* const pending = all_pending + (int64_t{span.slot} * a.value_heads + head) * max_drafts;
  const int accepted = has_past && source_row(span) == span.slot ? span.accepted : 0;
  if (has_past && lane == 0) {  // This is safe before the PDL wait: a later write goes through L2.
    constexpr int kWarpFloats = kDim * kDim / kWarps;
    prefetch_to_l2(source + warp * kWarpFloats, kWarpFloats * sizeof(float));
  }
  const int part = warp % kParts;
  const Convolution convolve(a, a.qkv_head(part, head));
  const Gating gating = a.gating(head);
  const float4 norm = a.norm[lane];
  pdl_wait();

  // The small loads go first, so that the convolution runs while the matrix arrives.
  fetch_inputs(a, span, head, shared);
#pragma unroll 1
  for (int i = threadIdx.x; i < accepted * static_cast<int>(sizeof(Pending) / sizeof(uint4)); i += kThreads) {
    cp_async(shared_address(shared.accepted) + i * sizeof(uint4), reinterpret_cast<const uint4*>(pending), i,
             true);
  }
  const uint2 gates = warp < width ? load_lane(a.gates[first_token + warp] + head * kDim) : uint2{};
  const bool finds_scalars = warp == kConvolvingWarps && lane < width;
  const float raw_a = finds_scalars ? a.proj_a[first_token + lane][head] : 0;
  const float raw_b = finds_scalars ? a.proj_b[first_token + lane][head] : 0;
  MatrixShare matrix;
  if (has_past) matrix.load(source);
  cp_async_wait_all();
  __syncthreads();

  if (warp < kConvolvingWarps) {
    for (int i = warp / kParts; i < width; i += kConvolvingWarps / kParts) {
      uint2 window[kConvWidth];
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap)
        window[tap] = load_lane(reinterpret_cast<const Bf16*>(&shared.inputs[i + tap][part * kHeadVectors]));
      const float4 convolved = convolve(window);
      shared.convolved[i][part][lane] = convolved;
      if (part == kKey && i > 0) pending[i - 1].key[lane] = convolved;
    }
  } else if (finds_scalars) {
    const DecayBeta scalars = gating(raw_a, raw_b);
    shared.decays[lane] = fast_exp2(scalars.log2_decay);
    shared.betas[lane] = scalars.beta;
  }
  save_conv_state(a, span, head, shared);
  __syncthreads();

  const int rows = MatrixShare::row_quad();
#pragma unroll 1
  for (int i = 0; i < accepted; ++i) {
    const Pending& draft = shared.accepted[i];
    matrix.update(draft.decay, draft.delta[rows], draft.key);
  }
#pragma unroll 1
  for (int i = 0; i < width; ++i) {
    const float decay = shared.decays[i];
    const float4 value = shared.convolved[i][kValue][rows];
    const float4 known = scaled(matrix.times(shared.convolved[i][kKey]), decay);
    const float4 delta =
        scaled({value.x - known.x, value.y - known.y, value.z - known.z, value.w - known.w}, shared.betas[i]);
    matrix.update(decay, delta, shared.convolved[i][kKey]);
    if (i == 0) {
      matrix.store(a.matrix(span.slot, head));
    } else {
      if (MatrixShare::leads_its_rows()) pending[i - 1].delta[rows] = delta;
      if (threadIdx.x == 0) pending[i - 1].decay = decay;
    }
    const float4 readout = matrix.times(shared.convolved[i][kQuery]);
    if (MatrixShare::leads_its_rows()) shared.readout[i][rows] = readout;
  }
  __syncthreads();

  if (warp >= width) return;
  store_lane(a.out[first_token + warp] + head * kDim,
             gated_norm(shared.readout[warp][lane], gates, norm, a.epsilon));
}

}  // namespace

void gdn_decode(const Queue& queue, const GatedDeltaRule& op) {
  const auto a = Arguments::of(op, 0, op.batch.decode_count);
  const Tensor& pending = op.state.pending;
  launch(queue, gdn_decode_kernel, {.blocks = dim3(a.value_heads, a.span_count), .threads = kThreads}, a,
         pending.data<Pending>(), pending ? extent(pending, 2) : 0);
}

}  // namespace shunter::cuda
