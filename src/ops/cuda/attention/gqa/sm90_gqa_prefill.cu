// GQA prefill, straight from the paged cache.

#include "ops/cuda/attention/prefill/sm90_flash_attention.cuh"
#include "ops/gqa.h"

namespace shunter::cuda {
namespace {

using flash::Stage;
using flash::Task;

/// The keys or the values.
struct Source {
  CUtensorMap map;   // For a BF16 cache.
  const Fp8* codes;  // For an FP8 cache.
};

template <int kSubtiles, bool kFp8>
struct PagedGqa : flash::Arguments {
  static constexpr int kKeySubtiles = kSubtiles;
  static constexpr int kValueSubtiles = kSubtiles;
  // With heads of 256 channels, shared memory and registers have room for only 64 keys.
  static constexpr int kKeyTokens = kSubtiles < 4 ? 128 : 64;
  static constexpr int kLoaders = kFp8 ? kWarpgroup : 1;
  static constexpr int kProducerRegisters = kFp8 ? 72 : 40;
  static constexpr bool kQueriesInRegisters = kSubtiles < 4 && !kFp8;
  static constexpr bool kRotatesQueries = false;
  static constexpr bool kClearsValues = true;

  Source keys;
  Source values;

  __device__ void load_keys(const Task& task, int tile, const Stage& to) const { load(keys, task, tile, to); }
  __device__ void load_values(const Task& task, int tile, const Stage& to) const {
    load(values, task, tile, to);
  }
  __device__ void finish(const Task& task, const flash::Result<kSubtiles>& result) const {
    result.store(*this, task, {result.softmax.total(0), result.softmax.total(1)});
  }

  static constexpr int kPages = kKeyTokens / kPageTokens;
  static constexpr int kPageSubtileBytes = kPageTokens * kTileRowBytes;

  /// The matrix of the cache that has the task's page `index`. A missing page is masked, so any other will
  /// do.
  __device__ int matrix_of(const Task& task, int index) const {
    const int last_page = ceil_div(task.key_count, kPageTokens) - 1;
    const int page = last_page < 0 ? 0 : attention.pages[task.first_page + min(index, last_page)];
    return page * attention.kv_heads + task.head / (attention.heads / attention.kv_heads);
  }

  /// One thread loads a BF16 tile by TMA.
  __device__ void load(const Source& source, const Task& task, int tile, const Stage& to) const
      requires(!kFp8) {
    int matrices[kPages];
#pragma unroll
    for (int i = 0; i < kPages; ++i) matrices[i] = matrix_of(task, tile * kPages + i);
    Mbarrier& full = to.acquire(*this);
    full.arrive_expect_tx(kSubtiles * kPages * kPageSubtileBytes);
#pragma unroll
    for (int i = 0; i < kSubtiles * kPages; ++i)
      tma_load(to.tile + i * kPageSubtileBytes, source.map,
               {i / kPages * kTileRowBytes, 0, matrices[i % kPages]}, full);
  }

  /// A warpgroup loads an FP8 tile and dequantises it.
  __device__ void load(const Source& source, const Task& task, int tile, const Stage& to) const
      requires(kFp8) {
    constexpr int kPageBytes = kPageTokens * 64 * kSubtiles;
    const auto page_at = [&](int index) {
      return source.codes + int64_t{matrix_of(task, index)} * kPageBytes;
    };
    Fp8Page<kSubtiles> pages[kPages];
#pragma unroll
    for (int i = 0; i < kPages; ++i) pages[i].load(page_at(tile * kPages + i), 64 * kSubtiles);
    if (threadIdx.x < kPages) prefetch_to_l2(page_at((tile + 1) * kPages + threadIdx.x), kPageBytes);
    Mbarrier& full = to.acquire(*this);
#pragma unroll
    for (int i = 0; i < kPages; ++i)
      pages[i].store(to.tile + i * kPageSubtileBytes, kPages * kPageSubtileBytes);
    fence_proxy_async();
    full.arrive();
  }
};

Source source_of(const Tensor& cache) {
  if (cache.dtype() == DType::kFP8) return {.codes = cache.data<Fp8>()};
  const int64_t row_bytes = cache.size(3) * 2;
  return {.map = tma_descriptor(
              {cache.data(), row_bytes, row_bytes, kPageTokens, cache.size(0) * cache.size(1)}, kPageTokens)};
}

}  // namespace

bool gqa_prefill(const Queue& queue, const Gqa& op) {
  const Batch& batch = op.batch;
  const bool quantizes = op.quantized && op.cache.keys.size(3) % kScaleBlock == 0;
  const auto arguments =
      flash::Arguments::of(queue, Attention::of(op, flash::kQueryTokens).prefill_spans(batch), op.queries,
                           quantizes ? op.quantized : Matrix{op.out});
  with_format_of(op.cache, [&]<int kHeadDim, typename Element>() {
    const PagedGqa<kHeadDim / 64, kIsFp8<Element>> problem{arguments, source_of(op.cache.keys),
                                                           source_of(op.cache.values)};
    flash::launch_attention(queue, problem, batch.token_count - batch.decode_count * batch.decode_width);
  });
  return quantizes;
}

}  // namespace shunter::cuda
