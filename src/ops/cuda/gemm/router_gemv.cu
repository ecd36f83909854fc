// The GEMV of a MoE router: a few tokens times a few hundred BF16 weight rows. Only the instructions after
// the input's arrival count, so a row's warps fold the norm's weight into it before the PDL wait.

#include "device/cuda/rows.cuh"
#include "ops/cuda/gemm/epilogue.cuh"
#include "ops/cuda/launch/launch.cuh"

namespace shunter::cuda {
namespace {

struct Arguments {
  const Bf16* input;
  const float* norm;
  const Bf16* weight;
  float* out;
  int rows;
  int width;
  float epsilon;
  float scale;
};

// Blocks: x over weight rows, y over tokens. Threads: x along a row, y over rows.
template <int kVectors>
__global__ void __launch_bounds__(kMostRowThreads) router_gemv_kernel(Arguments a) {
  __shared__ float2 of_warps[kMostRowThreads / kWarp];
  const int row = min(blockIdx.x * blockDim.y + threadIdx.y, a.rows - 1);
  Float8 weights[kVectors] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column_of(v) >= a.width) continue;
    weights[v] = load8(a.weight + row * a.width + column_of(v));
    if (a.norm == nullptr) continue;
    const Float8 gains = load8(a.norm + column_of(v));
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) weights[v].at[i] *= gains.at[i];
  }
  const unsigned warps = blockDim.x / kWarp;
  float2* const parts = of_warps + threadIdx.y * warps;
  const Bf16* input = a.input + blockIdx.y * a.width;
  float* out = a.out + blockIdx.y * a.rows + row;
  pdl_wait();

  uint4 loaded[kVectors] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column_of(v) < a.width) loaded[v] = stream_16_bytes(input + column_of(v));
  }
  float product = 0;
  float squares = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const Float8 values = unpack(loaded[v]);
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) {
      product += values.at[i] * weights[v].at[i];
      squares += values.at[i] * values.at[i];
    }
  }
  const float2 of_warp{lanes_sum(product), lanes_sum(squares)};
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = of_warp;
  __syncthreads();
  if (threadIdx.x != 0) return;
  float2 total{};
#pragma unroll 4
  for (unsigned i = 0; i < warps; ++i) total = {total.x + parts[i].x, total.y + parts[i].y};
  const float sum = total.x * a.scale;
  const float factor = a.norm == nullptr ? 1 : norm_factor(__fdividef(total.y, a.width) + a.epsilon);
  epilogue::Output{.rows = out, .is_f32 = true}.store(0, epilogue::Channel{factor}(sum));
}

}  // namespace

void router_gemv(const Queue& queue, const FusedGemv& op) {
  const int width = extent(op.input.rows, 1);
  const int rows = extent(op.weight.values, 0);
  const int vectors = width <= 2048 ? 2 : 4;
  const int threads = round_up(ceil_div(width, vectors * Float8::kSize), kWarp);
  // Many small blocks on one SM would break up the shared memory that the next two kernels need whole.
  const int block_rows = kMostRowThreads / threads;
  launch(queue, vectors == 2 ? router_gemv_kernel<2> : router_gemv_kernel<4>,
         {.blocks = dim3(ceil_div(rows, block_rows), extent(op.input.rows, 0)),
          .threads = dim3(threads, block_rows),
          .max_carveout = true},
         Arguments{.input = op.input.rows.data<Bf16>(),
                   .norm = op.input.norm.data<float>(),
                   .weight = op.weight.values.data<Bf16>(),
                   .out = op.out.rows.data<float>(),
                   .rows = rows,
                   .width = width,
                   .epsilon = op.input.epsilon,
                   .scale = op.out.scale});
}

}  // namespace shunter::cuda
