#pragma once

#include <vector>

#include "ops/residual_stream.h"
#include "ops/sparse_attention.h"

namespace shunter {

/// MLA from the queries to the heads' results, as model code asks for it, in the notation of mla.h.
///
/// The absorbed form multiplies each query and each result by a head's matrices, and attends to the latents
/// themselves. The expanded form multiplies every latent of the context, and then needs under a third of the
/// arithmetic for each pair of tokens. The back end chooses for each span.
struct MlaAttend {
  Tensor queries;  // ACT [T, H * (P + R)], strided, before RoPE
  MlaCache cache;
  Matrix key_absorption;  // [H, C, P]
  Matrix key_expansion;   // [H * P, C]: the same, transposed. If it is absent, no span is expanded.
  Matrix value_proj;      // [H, V, C]. To be expanded, V is a multiple of kScaleBlock.
  float scale = 1;
  LinearInput out;  // [T, H * V], either ACT or quantised
  // Optional: the cache rows that each token attends to, [T, k]. A token with a context of at most k tokens
  // lists them all. The absorbed form reads only those rows, and the expanded form masks the others.
  RowLists chosen;
};

/// Consecutive spans that take one form.
struct MlaRun {
  int first_span;
  int span_count;
  bool is_expanded;
};

/// Without `Batch::host_spans`, all spans are absorbed.
std::vector<MlaRun> plan_mla(const Step& step, const MlaAttend& op);

/// The absorbed form sets the scratch memory that it needs, and the expanded form fits
/// its chunks into that.
void mla_attend(const Step& step, const MlaAttend& op, std::span<const MlaRun> runs);

}  // namespace shunter
