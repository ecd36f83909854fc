// The residual update, RMS norm and FP8 quantisation, fused; and the quantisation alone.

#include <algorithm>

#include "ops/cuda/elementwise/norm_arguments.cuh"
#include "ops/elementwise.h"

namespace shunter::cuda {
namespace {

/// HBM has little to do from a projection before the norm until the routing has ended, so some blocks fetch a
/// sample of the experts' weights into L2. L2 is hardly faster than HBM, so this gains only if its hits are
/// spread among misses.
struct WeightPrefetch {
  static constexpr int kRunBytes = 16 << 10;
  static constexpr int64_t kStrideBytes = 16 * kRunBytes;
  static constexpr int kRunsOfBlock = 6;  // From each matrix. L2 does not keep more until it is used.

  const std::byte* matrices[2];
  unsigned blocks;

  static WeightPrefetch of(const Queue& queue, const std::array<Tensor, 2>& weights) {
    if (!weights[0] || !weights[1]) return {};
    const int64_t most = std::min(weights[0].bytes(), weights[1].bytes()) / (kRunsOfBlock * kStrideBytes);
    return {{weights[0].data<std::byte>(), weights[1].data<std::byte>()},
            static_cast<unsigned>(std::min<int64_t>(most, queue.sm_count / 2))};
  }

  __device__ void run(unsigned block) const {
    pdl_trigger();
    if (threadIdx.x != 0) return;
#pragma unroll 1
    for (unsigned index = block; index < kRunsOfBlock * blocks; index += blocks) {
      for (const std::byte* matrix : matrices) prefetch_to_l2(matrix + index * kStrideBytes, kRunBytes);
    }
  }
};

// One block a token, and then those that prefetch.
template <int kVectors, int kBatch>
__global__ void __launch_bounds__(kMostRowThreads)
    add_rms_norm_kernel(ResidualNorm norm, WeightedRows update, WeightPrefetch prefetch) {
  const unsigned tokens = gridDim.x - prefetch.blocks;
  if (blockIdx.x >= tokens) return prefetch.run(blockIdx.x - tokens);
  const int64_t token = blockIdx.x;
  Float8 gains[kVectors];
  norm.load_gains(gains);
  pdl_wait();
  norm.normalize(token, gains, [&](int column) {
    if (update.rows == nullptr) return load8(norm.residual + token * norm.hidden + column);
    return norm.add(token, column, [&](int at) { return update.sum<kBatch, false>(token, at); });
  });
}

// Half a warp takes each run that shares a scale, so that short rows fill a block too.
__global__ void quantize_kernel(const Bf16* input, int rows, Fp8Rows out) {
  constexpr unsigned kRunLanes = kScaleBlock / Float8::kSize;
  pdl_trigger();
  const unsigned run = blockIdx.x * (blockDim.x / kRunLanes) + threadIdx.x / kRunLanes;
  const unsigned runs_each = ceil_div(out.width, kScaleBlock);
  const int64_t row = run / runs_each;
  const int column =
      row < rows ? run % runs_each * kScaleBlock + threadIdx.x % kRunLanes * Float8::kSize : out.width;
  pdl_wait();
  out.store(row, column, column < out.width ? load8(input + row * out.width + column) : Float8{});
}

template <int kBatch>
auto norm_kernel_for(int vectors) {
  return vectors == 1   ? add_rms_norm_kernel<1, kBatch>
         : vectors == 2 ? add_rms_norm_kernel<2, kBatch>
                        : add_rms_norm_kernel<4, kBatch>;
}

}  // namespace

void add_rms_norm(const Queue& queue, const AddRmsNorm& op) {
  static_assert(kMaxHidden <= 4 * kMostRowThreads * Float8::kSize);
  const int hidden = extent(op.residual, 1);
  const int vectors = ceil_div(hidden, kMostRowThreads * Float8::kSize);
  const int threads = round_up(ceil_div(hidden, vectors * Float8::kSize), kWarp);
  const WeightPrefetch prefetch = WeightPrefetch::of(queue, op.next_weights);
  // A batch of nine takes the usual top 8 and a shared expert.
  const int count = op.update.weights ? extent(op.update.weights, 1) : 1;
  launch(queue,
         count == 1       ? norm_kernel_for<1>(vectors)
         : count % 8 == 1 ? norm_kernel_for<9>(vectors)
                          : norm_kernel_for<8>(vectors),
         {.blocks = dim3(extent(op.residual, 0) + prefetch.blocks), .threads = dim3(threads)},
         residual_norm_of(op), weighted_rows_of(op.update), prefetch);
}

void quantize(const Queue& queue, const Quantize& op) {
  constexpr int kThreads = 256;
  const int64_t blocks = ceil_div(op.out.scales.shape().elements() * kScaleBlock, kThreads * Float8::kSize);
  launch(queue, quantize_kernel, {.blocks = dim3(blocks), .threads = kThreads, .max_carveout = true},
         op.input.data<Bf16>(), extent(op.input, 0), fp8_rows(op.out));
}

}  // namespace shunter::cuda
