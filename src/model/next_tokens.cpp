#include "model/next_tokens.h"

#include <algorithm>

#include "device/trace_range.h"
#include "ops/indexer.h"
#include "ops/ngram_drafts.h"
#include "ops/speculation.h"

namespace shunter {
namespace {

/// `indices` are in rising order. The result is `rows` itself if they name all, and otherwise `spare`.
Tensor pick_rows(const Step& step, const Tensor& rows, const Tensor& indices, const Tensor& spare) {
  if (indices.size(0) == rows.size(0)) return rows;
  step.ops.gather_rows({.table = rows, .indices = indices, .out = spare});
  return spare;
}

/// `op` has everything but its logits, its biases and its history.
void sample(const Decoder& decoder, const Step& step, const Sampler& sampler, const Tensor& hidden,
            Sample op) {
  const TraceRange range("logits and sampling");
  const int64_t mark = step.scratch->used();
  op.logits = decoder.logits(step, hidden);
  op.biases = sampler.biases;
  op.history = sampler.history;
  step.ops.sample(op);
  step.scratch->rewind(mark);
}

/// Cuts `runs` into pieces that fit in scratch memory. Calls visit(piece, the tokens of those before it).
void for_pieces(std::span<const TokenRun> runs, int64_t at_once, const auto& visit) {
  int64_t before = 0;
  for (const TokenRun& run : runs) {
    for (int32_t done = 0; done < run.count;) {
      const auto count = static_cast<int32_t>(std::min<int64_t>(at_once, run.count - done));
      visit(TokenRun{run.first + done, count, run.span, run.tokens_after + run.count - done - count}, before);
      done += count;
      before += count;
    }
  }
}

void predict_prompts(const Decoder& decoder, const Step& step, const Sampler& sampler, const Tensor& hidden) {
  const PromptRows& prompt = sampler.prompt;
  const int64_t mark = step.scratch->used();
  for_pieces(prompt.logit_runs, prompt.at_once, [&](const TokenRun& piece, int64_t before) {
    const Tensor logits = decoder.logits(step, hidden.slice(0, piece.first, piece.count));
    step.ops.copy_words({prompt.logits.slice(0, before, piece.count).data(), logits.data(), logits.bytes()});
    step.scratch->rewind(mark);
  });
  for_pieces(prompt.score_runs, prompt.at_once, [&](const TokenRun& piece, int64_t before) {
    sample(decoder, step, sampler, hidden.slice(0, piece.first, piece.count),
           {.spans = step.batch.spans.slice(0, piece.span, 1),
            .settings = sampler.settings.slice(0, piece.span, 1),
            .out = prompt.scores.slice(0, before, piece.count),
            .scored = {.decode_count = 1, .decode_width = piece.count},
            .ahead = -piece.tokens_after,
            .given = true});
  });
}

/// A draft is drawn with the settings and the noise that its position's own sample will have. So even at a
/// high temperature the two agree about as often as their distributions overlap.
void draft_tokens(const Decoder& decoder, Step step, const Sampler& sampler, const Tensor& state,
                  const AcceptDrafts& accepted) {
  const TraceRange range("MTP drafts");
  const Batch checked = step.batch;
  const int spans = checked.span_count();
  const IndexerConfig& indexer = decoder.config().indexer;
  const bool shares_choice = indexer.drafts_share_choice && checked.decode_width > 2;
  if (shares_choice) take_lists(step, indexer.top_k);
  // This pass covers every token, since the MTP layer has a cache of its own to fill.
  const Stack::Result drafted = decoder.draft(step, sampler.history, state);
  if (checked.decode_width == 1) return;
  const auto last_rows = [&](const Tensor& rows) {
    return pick_rows(step, rows, accepted.last_tokens, step.buffer(spans, rows.size(1)));
  };
  Stack::Result last{last_rows(drafted.hidden)};
  last.state = drafted.state.data() == drafted.hidden.data() ? last.hidden : last_rows(drafted.state);
  if (shares_choice) reuse_lists(step, accepted.last_tokens);

  step.dp_metadata = {.tokens = step.dp_metadata.spans};
  for (int64_t draft = 0; draft < checked.decode_width - 1; ++draft) {
    step.batch = {accepted.draft_spans.slice(0, draft * spans, spans), checked.pages, spans, spans};
    if (draft > 0) last = decoder.draft(step, sampler.history, last.state);
    const Tensor out = sampler.out.slice(0, checked.scored_count() + draft * spans, spans);
    sample(decoder, step, sampler, last.hidden,
           {.spans = step.batch.spans, .settings = sampler.settings, .out = out, .ahead = 1});
  }
}

}  // namespace

void queue_next_tokens(const Decoder& decoder, const Step& step, const Sampler& sampler) {
  const Batch& batch = step.batch;
  const Drafting& drafting = sampler.drafting;
  const int drafts = drafting.drafts;
  if (drafts > 0) step.ops.resume_spans({batch, sampler.speculation_states});
  const auto [hidden, state, last_tokens] = decoder.forward(step, sampler.history);
  predict_prompts(decoder, step, sampler, hidden);
  // Masks are fetched after the model, so that the host can compute them while it runs.
  if (sampler.masks)
    step.ops.fetch_masks(
        {batch.spans, sampler.settings, sampler.mask_headers, sampler.host_masks, sampler.masks});
  const Tensor sampled = sampler.out.first(batch.scored_count());
  sample(decoder, step, sampler,
         pick_rows(step, hidden, last_tokens, step.buffer(sampled.size(0), hidden.size(1))),
         {.spans = batch.spans,
          .settings = sampler.settings,
          .out = sampled,
          .scored = batch.scored(),
          .stores = drafts == 0,
          .masks = sampler.masks,
          .hidden = hidden});
  if (drafts == 0) return;

  const int64_t mtp_drafts = drafting.longest_ngram > 0 ? 0 : drafting.made_in(batch);
  const AcceptDrafts accept{.batch = batch,
                            .settings = sampler.settings,
                            .synthetic_rate = drafting.synthetic_rate,
                            .most_drafts = drafts,
                            .sampled = sampled,
                            .history = sampler.history,
                            .speculation_states = sampler.speculation_states,
                            .last_tokens = step.scratch->take(DType::kI32, {batch.span_count()}),
                            .draft_spans = step.scratch->take_records<Span>(mtp_drafts * batch.span_count())};
  step.ops.accept_drafts(accept);
  if (drafting.longest_ngram == 0) return draft_tokens(decoder, step, sampler, state, accept);
  step.ops.ngram_drafts(
      {.spans = batch.spans,
       .settings = sampler.settings,
       .shortest = drafting.shortest_ngram,
       .longest = drafting.longest_ngram,
       .always_drafts = drafting.synthetic_rate >= 0,
       .history = sampler.history,
       .speculation_states = sampler.speculation_states,
       .out = sampler.out.slice(0, batch.scored_count(), int64_t{drafts} * batch.span_count())});
}

}  // namespace shunter
