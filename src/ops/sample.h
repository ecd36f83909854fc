#pragma once

#include "ops/batch.h"
#include "ops/sampling.h"

// The sampler's ops, in the notation of ops.h.
namespace shunter {

/// For each wanted row: bias, then penalties, the mask, bans, temperature, min-p, top-k, top-p, and the draw,
/// whose noise is keyed by the new token's position. Each filter keeps all that tie with the last token it
/// keeps, and top-p is a share of what min-p and top-k left. The token is always a valid id. Its `logprob` is
/// NaN if any of the row's logits is not finite, and -infinity if the mask and the bans leave no token.
struct Sample {
  Tensor logits;    // F32 [scored rows, vocabulary]; not changed
  Tensor spans;     // [S] of Span
  Tensor settings;  // [S] of SamplingRow
  Tensor biases;    // I32 [slots, most, 2]: LogitBias records, then those of token_bans.h
  Tensor history;   // as in LocateTokens
  Tensor out;       // [scored rows] of Sampled; rows that are not wanted are left alone
  ScoredRows scored;
  int ahead = 0;       // A span's last row draws for position `Span::length` + this.
  bool stores = true;  // Puts the token in the history, where the next step finds it.
  // I32 [slots, most, words]: the tokens that each of a span's rows may draw. Absent: any.
  Tensor masks;
  bool given = false;  // Every row, wanted or not, scores the history's token. `token` gets its rank.
  // ACT [T, any], optional: the normed rows that the logits came from. Most of a prompt's tokens have no
  // logits, so a span's `logprob` is also NaN if any of its rows here is. If all is well, one that is not
  // wanted gets a `logprob` of 0.
  Tensor hidden;
};

/// Copies the masks that have reached the host's tables by now, for each span with a `mask_ticket`. It never
/// waits: a span whose masks are late gets a `mask_count` of 0, and the host must drop what it samples.
struct FetchMasks {
  Tensor spans;       // [S] of Span
  Tensor settings;    // [S] of SamplingRow
  Tensor headers;     // [slots] of MaskHeader, in `Device::allocate_host` memory
  Tensor host_masks;  // like `masks`, in that memory too
  Tensor masks;       // out, as in Sample
};

}  // namespace shunter
