// Kernels that sweep a whole buffer: random weights, and the bandwidth probe.

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/elementwise.h"
#include "ops/sampling.h"

namespace shunter::cuda {
namespace {

Grid resident_grid(const Queue& queue) { return {.blocks = dim3(queue.sm_count * 4), .threads = 512}; }

__device__ int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

template <typename T>
__global__ void fill_random_kernel(T* out, int64_t count, int64_t width, FillRandom op, bool random_bytes) {
  // This one writes weights, which later kernels read early, so it does not let them start.
  cudaGridDependencySynchronize();
  for (int64_t i = thread_in_grid(); i < count; i += grid_threads()) {
    const int64_t index = op.first + op.step * i + (op.gap == 0 ? 0 : i / width * op.gap);
    // Rounded twice, as on the CPU, so that both back ends make the same weights.
    const float value = __fadd_rn(op.mean, __fmul_rn(op.deviation, random_element(op.seed, index)));
    out[i] = random_bytes ? T(static_cast<float>(random_bits(op.seed, index) & 0xFFU)) : T(value);
  }
}

__global__ void read_through_kernel(const uint4* memory, int64_t count) {
  constexpr int kInFlight = 4;
  pdl_wait();
  uint32_t digest = 0;
  for (int64_t first = thread_in_grid(); first < count; first += kInFlight * grid_threads()) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] = stream_16_bytes(memory + min(first + i * grid_threads(), count - 1));
    for (const uint4& bytes : loaded) digest ^= bytes.x ^ bytes.y ^ bytes.z ^ bytes.w;
  }
  if (digest == 1) __nanosleep(1);  // An effect that the assembler cannot prove absent keeps the loads.
}

}  // namespace

void fill_random(const Queue& queue, const FillRandom& op) {
  const auto fill = [&]<typename T>(T* out) {
    launch(queue, fill_random_kernel<T>, resident_grid(queue), out, op.out.shape().elements(),
           op.out.size(-1), op, op.out.dtype() == DType::kFP4Pair);
  };
  switch (op.out.dtype()) {
    case DType::kF32:
      return fill(op.out.data<float>());
    case DType::kBF16:
      return fill(op.out.data<Bf16>());
    case DType::kFP8:
      return fill(op.out.data<__nv_fp8_e4m3>());
    case DType::kFP4Pair:
    case DType::kE8M0:
      return fill(op.out.data<uint8_t>());
    default:
      throw Error(text("fill_random cannot make ", op.out.dtype()));
  }
}

void read_through(const Queue& queue, const Tensor& memory) {
  launch(queue, read_through_kernel, resident_grid(queue), memory.data<uint4>(), memory.bytes() / 16);
}

}  // namespace shunter::cuda
