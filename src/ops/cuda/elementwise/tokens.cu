// The small kernels that run once a step.

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/elementwise.h"
#include "ops/gqa.h"
#include "ops/speculation.h"

namespace shunter::cuda {
namespace {

struct LocateArguments {
  const Span* spans;
  const int* pages;
  const int* history;
  int history_stride;
  int* token_ids;
  int* positions;
  int* routed_positions;
  int* cache_rows;
  int* last_tokens;
  ScoredRows scored;
  int ahead;
  int token_count;
};

__global__ void copy_words_kernel(uint32_t* to, const uint32_t* from, int64_t count) {
  pdl_wait();
  if (thread_in_grid() < count) to[thread_in_grid()] = __ldcv(from + thread_in_grid());
}

// One block a span. It is a pass's first kernel, so the batch has arrived before any later one starts.
__global__ void locate_tokens_kernel(LocateArguments a) {
  pdl_wait();
  const Span span = a.spans[blockIdx.x];
  if (const int scored = a.scored.count_of(blockIdx.x); static_cast<int>(threadIdx.x) < scored) {
    a.last_tokens[a.scored.first_of(blockIdx.x) + threadIdx.x] =
        span.first_token + span.token_count - scored + threadIdx.x;
  }
  // The last block also takes the padding after its span.
  const int count = blockIdx.x == gridDim.x - 1 ? a.token_count - span.first_token : span.token_count;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int token = span.first_token + i;
    const int position = i < span.token_count ? max(span.length - span.token_count + i, -1) : -1;
    const bool live = position >= 0;
    a.positions[token] = position;
    if (a.routed_positions != nullptr)
      a.routed_positions[token] = i < span.token_count - span.unused_drafts ? position : -1;
    a.token_ids[token] = live ? a.history[int64_t{span.slot} * a.history_stride + position + a.ahead] : 0;
    a.cache_rows[token] =
        live ? a.pages[span.first_page + position / kPageTokens] * kPageTokens + position % kPageTokens : -1;
  }
}

__global__ void resume_spans_kernel(Span* spans, int count, const SpeculationState* speculation_states) {
  pdl_wait();
  if (thread_in_grid() < count) resume(spans[thread_in_grid()], speculation_states);
}

__global__ void accept_drafts_kernel(Acceptance acceptance) {
  pdl_wait();
  if (thread_in_grid() < acceptance.span_count()) acceptance.accept(static_cast<int>(thread_in_grid()));
}

// One block a row.
__global__ void gather_rows_kernel(const Bf16* table, const int* indices, int width, float scale, Bf16* out) {
  pdl_wait();
  const Bf16* row = table + int64_t{indices[blockIdx.x]} * width;
  for (int column = threadIdx.x * Float8::kSize; column < width; column += blockDim.x * Float8::kSize) {
    Float8 values = load8(row + column);
    for (float& value : values.at) value *= scale;
    store_16_bytes(out + int64_t{blockIdx.x} * width + column, pack(values));
  }
}

// One block a token, one thread a frequency.
__global__ void rotary_table_kernel(const int* positions, const float* frequencies, float scale, float* out) {
  pdl_wait();
  float sine;
  float cosine;
  sincosf(static_cast<float>(positions[blockIdx.x]) * frequencies[threadIdx.x], &sine, &cosine);
  float* row = out + int64_t{blockIdx.x} * 2 * blockDim.x;
  row[threadIdx.x] = scale * cosine;
  row[blockDim.x + threadIdx.x] = scale * sine;
}

}  // namespace

void copy_words(const Queue& queue, const CopyWords& op) {
  launch(queue, copy_words_kernel, grid_over(op.bytes / 4), static_cast<uint32_t*>(op.to),
         static_cast<const uint32_t*>(op.from), op.bytes / 4);
}

void locate_tokens(const Queue& queue, const LocateTokens& op) {
  launch(queue, locate_tokens_kernel, {.blocks = dim3(extent(op.batch.spans, 0)), .threads = 256},
         LocateArguments{.spans = op.batch.spans.data<Span>(),
                         .pages = op.batch.pages.data<int>(),
                         .history = op.history.data<int>(),
                         .history_stride = extent(op.history, 1),
                         .token_ids = op.token_ids.data<int>(),
                         .positions = op.positions.data<int>(),
                         .routed_positions = op.routed_positions.data<int>(),
                         .cache_rows = op.cache_rows.data<int>(),
                         .last_tokens = op.last_tokens.data<int>(),
                         .scored = op.batch.scored(),
                         .ahead = op.ahead,
                         .token_count = op.batch.token_count});
}

void resume_spans(const Queue& queue, const ResumeSpans& op) {
  launch(queue, resume_spans_kernel, grid_over(op.batch.decode_count, kWarp), op.batch.spans.data<Span>(),
         op.batch.decode_count, op.speculation_states.data<SpeculationState>());
}

void accept_drafts(const Queue& queue, const AcceptDrafts& op) {
  launch(queue, accept_drafts_kernel, grid_over(op.batch.span_count(), kWarp), Acceptance(op));
}

void gather_rows(const Queue& queue, const GatherRows& op) {
  launch(queue, gather_rows_kernel, {.blocks = dim3(extent(op.out, 0)), .threads = 256},
         op.table.data<Bf16>(), op.indices.data<int>(), extent(op.out, 1), op.scale, op.out.data<Bf16>());
}

void rotary_table(const Queue& queue, const RotaryTable& op) {
  launch(queue, rotary_table_kernel,
         {.blocks = dim3(extent(op.out, 0)), .threads = dim3(extent(op.frequencies, 0))},
         op.positions.data<int>(), op.frequencies.data<float>(), op.scale, op.out.data<float>());
}

}  // namespace shunter::cuda
