#include "ops/mla_attention.h"

#include "ops/linear.h"

namespace shunter {
namespace {

int64_t heads_of(const MlaAttend& op) { return op.value_proj.values.size(0); }
int64_t out_width(const MlaAttend& op) { return heads_of(op) * op.value_proj.values.size(1); }
int64_t top_k_of(const MlaAttend& op) { return op.chosen ? op.chosen.rows.size(1) : 0; }

Batch spans_of(const Batch& batch, int first, int count) {
  if (count == batch.span_count()) return batch;
  Batch part = batch;
  part.spans = batch.spans.slice(0, first, count);
  part.host_spans = batch.host_spans.subspan(first, count);
  part.decode_count = std::clamp(batch.decode_count - first, 0, count);
  part.skipped_tokens = part.host_spans.front().first_token;
  part.token_count =
      part.host_spans.back().first_token + part.host_spans.back().token_count - part.skipped_tokens;
  return part;
}

/// The rows of a step's tensor that belong to some of its spans.
Tensor rows_of(const Step& step, const Batch& part, const Tensor& all) {
  return !all ? all : all.slice(0, part.skipped_tokens - step.batch.skipped_tokens, part.token_count);
}

void attend_absorbed(const Step& step, const MlaAttend& op, const Batch& batch) {
  const int64_t heads = heads_of(op);
  const int64_t rows = batch.token_count * heads;
  const auto by_token = [&](const Tensor& tensor) {
    return tensor.reshape({batch.token_count, heads * tensor.size(1)});
  };
  const Tensor head_rows = step.scratch->take(DType::kI32, {rows});
  const Grouping by_head{.groups = step.scratch->take_records<ExpertGroup>(heads),
                         .input_rows = head_rows,
                         .output_rows = head_rows};
  const int64_t rank = op.cache.latents.size(3);
  // Sparse attention can quantise as it writes.
  const bool is_fp8 =
      op.chosen && rank % kScaleBlock == 0 &&
      step.ops.select_gemm({.weight = op.value_proj, .rows = rows}).input == Format::kBlockFp8;
  const Matrix attended = is_fp8 ? step.fp8_buffer(rows, rank) : Matrix{step.buffer(rows, rank)};
  const int64_t before_queries = step.scratch->used();
  const SplitQueries split{.queries = rows_of(step, batch, op.queries),
                           .rotary = rows_of(step, batch, step.rotary),
                           .nope = step.buffer(rows, op.key_absorption.columns()),
                           .rope = step.buffer(rows, op.cache.rope_keys.size(3)),
                           .groups = by_head.groups,
                           .rows = head_rows};
  step.ops.split_queries(split);
  const Tensor queries =
      by_token(linear(step, {.input = {split.nope}, .weight = op.key_absorption, .grouping = by_head}));
  if (op.chosen) {
    const RowLists chosen{rows_of(step, batch, op.chosen.rows), rows_of(step, batch, op.chosen.counts)};
    step.ops.sparse_attention(
        {.queries = queries,
         .rope_queries = by_token(split.rope),
         .tables = {{{op.cache.latents, op.cache.rope_keys, chosen}}},
         .scale = op.scale,
         .out = {by_token(attended.values), is_fp8 ? by_token(attended.scales) : Tensor()}});
  } else {
    step.ops.mla({.batch = batch,
                  .queries = queries,
                  .rope_queries = by_token(split.rope),
                  .cache = op.cache,
                  .scale = op.scale,
                  .out = by_token(attended.values)});
  }

  // The queries' memory has room for what follows, including a result to quantise, which no dry run has.
  step.scratch->rewind(before_queries);
  const Tensor out =
      op.out.values ? rows_of(step, batch, op.out.values) : step.buffer(batch.token_count, out_width(op));
  linear(step, {.input = is_fp8 ? LinearInput{.quantized = attended} : LinearInput{attended.values},
                .weight = op.value_proj,
                .grouping = by_head,
                .out = out.reshape({rows, out_width(op) / heads})});
  if (const Matrix& fp8 = op.out.quantized)
    step.ops.quantize({out, {rows_of(step, batch, fp8.values), rows_of(step, batch, fp8.scales)}});
}

/// Views a stack of matrices as one matrix.
Matrix joined(const Matrix& stack) {
  const auto join = [](const Tensor& tensor) {
    if (!tensor) return tensor;
    const int64_t rows = tensor.size(0) * tensor.size(1);
    return tensor.reshape(tensor.shape().rank() == 2 ? Shape{rows} : Shape{rows, tensor.size(2)});
  };
  return {join(stack.values), join(stack.scales), join(stack.row_scales), stack.weight_only};
}

/// Decode reads the latents in at least 8 bits, so no GPU may round them to 4 in order to expand them.
Tensor expand(const Step& step, const Tensor& latents, Matrix weight) {
  weight.weight_only = weight.weight_only || is_fp4(weight.format());
  return linear(step, {.input = {latents}, .weight = weight});
}

/// The workspace of `ExpandedMla`, for all of a step's tokens.
struct Partials {
  Partials(Arena& arena, const Step& step, const MlaAttend& op)
      : sums(arena.take(DType::kF32, {step.tokens(), out_width(op)})),
        softmax(arena.take(DType::kF32, {step.tokens(), heads_of(op) * 2})) {}

  Tensor sums;
  Tensor softmax;
};

/// The rows of the longest chunk that fits in `bytes` of scratch memory.
int chunk_rows_within(const Step& step, const MlaAttend& op, int64_t bytes) {
  // The latents count three times, since each GEMM may take a quantised copy.
  const int64_t row_elements = 3 * op.cache.latents.size(3) + op.cache.rope_keys.size(3) +
                               op.key_expansion.values.size(0) + out_width(op);
  const int64_t mask_bytes = op.chosen ? ceil_div(step.tokens(), 8) : 0;
  const int64_t rows =
      (bytes - 16 * Arena::kAlignment) / (row_elements * size_of(step.activations) + mask_bytes);
  return static_cast<int>(std::min<int64_t>(rows, kMostChunkRows) / kContextAlignment * kContextAlignment);
}

void attend_chunk(const Step& step, const MlaAttend& op, const ContextChunk& chunk,
                  const Partials& partials) {
  const int64_t mark = step.scratch->used();
  GatherLatents gather{.chunk = chunk,
                       .cache = op.cache,
                       .latents = step.buffer(chunk.rows, op.cache.latents.size(3)),
                       .rope_keys = step.buffer(chunk.rows, op.cache.rope_keys.size(3))};
  const auto drops_rows = [&](const Span& span) { return span.length > top_k_of(op); };
  if (op.chosen && std::ranges::any_of(chunk.batch.host_spans, drops_rows)) {
    gather.chosen_rows = rows_of(step, chunk.batch, op.chosen.rows);
    gather.chosen_counts = rows_of(step, chunk.batch, op.chosen.counts);
    gather.masks = step.scratch->take(
        DType::kI32, {chunk.rows / kContextAlignment, chunk.batch.token_count, MaskBit::kTileWords});
  }
  step.ops.gather_latents(gather);
  step.ops.expanded_mla(
      {.chunk = chunk,
       .queries = rows_of(step, chunk.batch, op.queries),
       .rotary = rows_of(step, chunk.batch, step.rotary),
       .keys = expand(step, gather.latents, op.key_expansion),
       .rope_keys = gather.rope_keys,
       .values = expand(step, gather.latents, joined(op.value_proj)),
       .scale = op.scale,
       .partial_sums = rows_of(step, chunk.batch, partials.sums),
       .partial_softmax = rows_of(step, chunk.batch, partials.softmax),
       .out = rows_of(step, chunk.batch, op.out.values ? op.out.values : op.out.quantized.values),
       .out_scales = rows_of(step, chunk.batch, op.out.quantized.scales),
       .masks = gather.masks});
  step.scratch->rewind(mark);
}

void attend_expanded(const Step& step, const MlaAttend& op, const MlaRun& run) {
  const Partials partials(*step.scratch, step, op);
  const int most_rows = chunk_rows_within(step, op, step.scratch->remaining());
  require(most_rows > 0, "no chunk of MLA's context fits in ", step.scratch->remaining(), " bytes");
  const int end = run.first_span + run.span_count;
  for (int span = run.first_span, keys_done = 0; span < end;) {
    const int first_span = span;
    ContextChunk chunk{.first_key = keys_done};
    while (span < end && chunk.rows < most_rows) {
      const int keys = round_up(step.batch.host_spans[span].length, kContextAlignment);
      const int taken = std::min(keys - keys_done, most_rows - chunk.rows);
      chunk.rows += taken;
      keys_done = (keys_done + taken) % keys;
      if (keys_done == 0) ++span;
    }
    chunk.batch = spans_of(step.batch, first_span, span - first_span + (keys_done > 0 ? 1 : 0));
    attend_chunk(step, op, chunk, partials);
  }
}

}  // namespace

std::vector<MlaRun> plan_mla(const Step& step, const MlaAttend& op) {
  const Batch& batch = step.batch;
  if (batch.host_spans.empty() || batch.decode_count == batch.span_count() || !op.key_expansion)
    return {{0, batch.span_count(), false}};
  Arena needed;
  const Partials partials(needed, step, op);
  const bool has_room = chunk_rows_within(step, op, step.scratch->remaining() - needed.used()) > 0;

  std::vector<MlaRun> runs;
  for (int index = 0; index < batch.span_count(); ++index) {
    const Span& span = batch.host_spans[index];
    const bool expands = has_room && index >= batch.decode_count && span.length > 0 &&
                         step.ops.expands_mla({.span = span,
                                               .heads = heads_of(op),
                                               .nope_dim = op.key_absorption.columns(),
                                               .value_dim = op.value_proj.values.size(1),
                                               .follows_expanded = runs.empty() || runs.back().is_expanded,
                                               .top_k = top_k_of(op)});
    if (runs.empty() || runs.back().is_expanded != expands) runs.push_back({index, 0, expands});
    ++runs.back().span_count;
  }
  return runs;
}

void mla_attend(const Step& step, const MlaAttend& op, std::span<const MlaRun> runs) {
  for (const MlaRun& run : runs) {
    // A kernel writes nothing until those before it have finished, so the runs can use the same memory.
    const int64_t mark = step.scratch->used();
    if (run.is_expanded) {
      attend_expanded(step, op, run);
    } else {
      attend_absorbed(step, op, spans_of(step.batch, run.first_span, run.span_count));
    }
    step.scratch->rewind(mark);
  }
}

}  // namespace shunter
