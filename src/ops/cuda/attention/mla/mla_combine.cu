// Combines MLA's split-KV partials. For each of a task's N partials, some blocks sum 1 / N of the task's
// output over all N. Every block therefore reads about as much, however the tasks were split.

#include "ops/cuda/attention/mla/mla_tasks.cuh"

namespace shunter::cuda {
namespace {

using namespace mla_tasks;

constexpr int kWarps = 8;
constexpr int kBlocksPerSm = 4;
constexpr int kRowVectors = kMlaLatentDim / 4;
constexpr int kLoadsAtOnce = 8;

__device__ void store(const Combined& combined, Bf16* rows, int vector) {
  const float inverse = combined.total == 0 ? 0 : __fdividef(1, combined.total);
  auto* pairs = reinterpret_cast<uint32_t*>(rows) + vector / 4 * 8 + vector % 4;
  pairs[0] = pack_bf16(combined.sums.x * inverse, combined.sums.y * inverse);
  pairs[4] = pack_bf16(combined.sums.z * inverse, combined.sums.w * inverse);
}

/// A warp divides the partials among `kWays` sets of lanes, and each lane holds `kVectors` vectors of a row.
template <int kWays, int kVectors>
__device__ void combine_share(const Schedule& schedule, const Split& split) {
  constexpr int kLanes = kWarp / kWays;
  constexpr int kAtOnce = kLoadsAtOnce / kVectors;
  constexpr int kWarpVectors = kLanes * kVectors;
  const int way = threadIdx.x % kWarp / kLanes;
  const int own = blockIdx.z - split.first_team;
  const int warp = (threadIdx.x / kWarp * kBlocksPerSm + blockIdx.y) * split.count + own;
  const Partial* const partials =
      schedule.partials + 2 * (split.first_team * schedule.team_blocks + blockIdx.x);
  for (int first_vector = warp * kWarpVectors; first_vector < split.rows * kRowVectors;
       first_vector += split.count * kBlocksPerSm * kWarps * kWarpVectors) {
    const int row = first_vector / kRowVectors;
    const int column = first_vector % kRowVectors + threadIdx.x % kLanes;
    Combined combined[kVectors];
#pragma unroll 1
    for (int first = way; first < split.count; first += kAtOnce * kWays) {
      float4 sums[kAtOnce][kVectors];
      float2 peaks_and_totals[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = min(first + i * kWays, split.count - 1);
        const Partial& partial = partials[index == 0 ? 1 : 2 * index * schedule.team_blocks];
        peaks_and_totals[i] = partial.peak_and_total[row];
#pragma unroll
        for (int v = 0; v < kVectors; ++v) sums[i][v] = partial.sums[row][column + v * kLanes];
      }
      float peak = combined[0].peak;
      for (const float2& part : peaks_and_totals) peak = fmaxf(peak, part.x);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kVectors == 1) {
          combined[v].raise_peak(peak);
        } else {
          combined[v] = {.peak = peak};
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (first + i * kWays < split.count) combined[v].add_below_peak(sums[i][v], peaks_and_totals[i]);
        }
      }
      if constexpr (kVectors > 1) break;  // Callers ask for several vectors only if one round covers all.
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kWays > 1) combined[v].template combine_ways<kLanes>();
      if (way == 0) store(combined[v], split.out + row * kMlaLatentDim, column + v * kLanes);
    }
  }
}

// Blocks: x and z as in the MLA kernel, y over parts of their work.
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerSm) mla_combine_kernel(Schedule schedule) {
  __shared__ Split splits[2];
  pdl_wait();
  if (threadIdx.x < 2)
    splits[threadIdx.x] =
        schedule.partials[2 * (blockIdx.z * schedule.team_blocks + blockIdx.x) + threadIdx.x].split;
  __syncthreads();
#pragma unroll 1
  for (const Split& split : splits) {
    if (split.count == 0) continue;
    if (split.count <= 2) {
      combine_share<1, 4>(schedule, split);
    } else if (split.count <= 4) {
      combine_share<1, 2>(schedule, split);
    } else if (split.count <= 8) {
      combine_share<1, 1>(schedule, split);
    } else if (split.count <= 16) {
      combine_share<2, 1>(schedule, split);
    } else if (split.count <= 32) {
      combine_share<4, 1>(schedule, split);
    } else {
      combine_share<8, 1>(schedule, split);
    }
  }
}

}  // namespace

int64_t mla_scratch_bytes(int sm_count) { return 2 * sizeof(Partial) * sm_count; }

void mla_tasks::combine(const Queue& queue, const Schedule& schedule) {
  launch(queue, mla_combine_kernel,
         {.blocks = schedule.blocks(kBlocksPerSm), .threads = kWarps * kWarp, .max_carveout = true},
         schedule);
}

}  // namespace shunter::cuda
