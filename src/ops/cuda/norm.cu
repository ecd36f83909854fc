// The residual update, RMS norm and FP8 quantisation, fused; and the quantisation alone.

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch.cuh"

namespace shunter::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kLanesPerScale = kScaleBlock / Float8::kSize;

struct Fp8Rows {
  Fp8* codes;
  float* scales;
  int width;

  // Whole warps call this, with consecutive columns. Lanes past the row's end bring zeros.
  __device__ void store(int64_t row, int column, const Float8& values) const {
    float peak = 0;
    for (float value : values.at) peak = fmaxf(peak, fabsf(value));
    const float scale = fp8_scale_for(lanes_max<kLanesPerScale>(peak));
    if (column >= width) return;
    const float inverse = 1 / scale;
    const auto pair = [&](int i) -> uint32_t {
      return pack_fp8(values.at[i] * inverse, values.at[i + 1] * inverse);
    };
    *reinterpret_cast<uint2*>(codes + row * width + column) = {pair(0) | pair(2) << 16, pair(4) | pair(6)
                                                                                                      << 16};
    if (column % kScaleBlock == 0) scales[row * ceil_div(width, kScaleBlock) + column / kScaleBlock] = scale;
  }
};

struct NormArguments {
  Bf16* residual;
  const Bf16* update_rows;
  const float* update_weights;
  int update_count;
  float update_scale;
  const float* weight;
  float epsilon;
  int hidden;
  Bf16* out;
  Fp8Rows quantized;
};

template <int kBatch>
__device__ Float8 updated_residual(const NormArguments& a, int64_t token, int column) {
  Bf16* residual = a.residual + token * a.hidden + column;
  const uint4 before = load_16_bytes(residual);
  if (a.update_rows == nullptr) return unpack(before);

  // Rows are loaded a batch at a time, so that a decode step waits for memory once.
  Float8 sum{};
  for (int first = 0; first < a.update_count; first += kBatch) {
    uint4 rows[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int64_t row = token * a.update_count + min(first + j, a.update_count - 1);
      rows[j] = stream_16_bytes(a.update_rows + row * a.hidden + column);
      weights[j] = a.update_weights != nullptr ? a.update_weights[row] : 1;
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const bool counts = weights[j] != 0 && first + j < a.update_count;
      const Float8 row = unpack(counts ? rows[j] : uint4{});
#pragma unroll
      for (int i = 0; i < Float8::kSize; ++i) sum.at[i] += weights[j] * row.at[i];
    }
  }
  Float8 values = unpack(before);
#pragma unroll
  for (int i = 0; i < Float8::kSize; ++i) values.at[i] += a.update_scale * sum.at[i];
  const uint4 stored = pack(values);
  store_16_bytes(residual, stored);
  return unpack(stored);
}

__device__ float block_sum(float value) {
  __shared__ float of_warp[kMaxThreads / kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = lanes_sum(value);
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return lanes_sum(lane < blockDim.x / kWarp ? of_warp[lane] : 0);
}

// One block a token. The row stays in registers, `kVectors` of eight to a thread.
template <int kVectors, int kBatch>
__global__ void __launch_bounds__(kMaxThreads) norm_kernel(NormArguments a) {
  const int64_t token = blockIdx.x;
  const auto column_of = [](int vector) -> int {
    return (vector * blockDim.x + threadIdx.x) * Float8::kSize;
  };
  Float8 gains[kVectors] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column_of(v) < a.hidden) gains[v] = load8(a.weight + column_of(v));
  }
  await_inputs();

  float squares = 0;
  Float8 values[kVectors] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column_of(v) < a.hidden) values[v] = updated_residual<kBatch>(a, token, column_of(v));
#pragma unroll
    for (int i = 0; i < Float8::kSize; ++i) {
      squares += values[v].at[i] * values[v].at[i];
      values[v].at[i] *= gains[v].at[i];
    }
  }
  const float inverse_rms = rsqrtf(block_sum(squares) / static_cast<float>(a.hidden) + a.epsilon);

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    for (float& value : values[v].at) value *= inverse_rms;
    const uint4 result = pack(values[v]);
    if (column_of(v) < a.hidden) store_16_bytes(a.out + token * a.hidden + column_of(v), result);
    if (a.quantized.codes != nullptr) a.quantized.store(token, column_of(v), unpack(result));
  }
}

// Rows along x, runs of columns along y.
__global__ void quantize_kernel(const Bf16* input, Fp8Rows out) {
  await_inputs();
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * Float8::kSize;
  out.store(row, column, column < out.width ? load8(input + row * out.width + column) : Float8{});
}

Fp8Rows fp8_rows(const Matrix& matrix) {
  return {matrix.values.data<Fp8>(), matrix.scales.data<float>(), matrix ? extent(matrix.values, 1) : 0};
}

template <int kBatch>
auto norm_kernel_for(int vectors) {
  return vectors == 1   ? norm_kernel<1, kBatch>
         : vectors == 2 ? norm_kernel<2, kBatch>
                        : norm_kernel<4, kBatch>;
}

}  // namespace

void add_rms_norm(const Queue& queue, const AddRmsNorm& op) {
  static_assert(kMaxHidden <= 4 * kMaxThreads * Float8::kSize);
  const int hidden = extent(op.residual, 1);
  const int vectors = ceil_div(hidden, kMaxThreads * Float8::kSize);
  const int threads = round_up(ceil_div(hidden, vectors * Float8::kSize), kWarp);
  launch(queue, op.update.weights ? norm_kernel_for<8>(vectors) : norm_kernel_for<1>(vectors),
         {.blocks = dim3(extent(op.residual, 0)), .threads = dim3(threads)},
         NormArguments{.residual = op.residual.data<Bf16>(),
                       .update_rows = op.update.rows.data<Bf16>(),
                       .update_weights = op.update.weights.data<float>(),
                       .update_count = op.update.weights ? extent(op.update.weights, 1) : 1,
                       .update_scale = op.update.scale,
                       .weight = op.weight.data<float>(),
                       .epsilon = op.epsilon,
                       .hidden = hidden,
                       .out = op.out.data<Bf16>(),
                       .quantized = fp8_rows(op.quantized)});
}

void quantize(const Queue& queue, const Quantize& op) {
  constexpr int kThreads = 256;
  const dim3 blocks(extent(op.input, 0), ceil_div(extent(op.input, 1), kThreads * Float8::kSize));
  launch(queue, quantize_kernel, {.blocks = blocks, .threads = kThreads}, op.input.data<Bf16>(),
         fp8_rows(op.out));
}

}  // namespace shunter::cuda
