#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/scheduler/scheduler_output.h"

// Which CUDA graphs a rank captures, and which of them a step replays.
//
// Ranks must agree on a step's all-to-all, its micro-batches and its drafts, and on nothing else. So in a
// mixed step, where some DP rank has a chunk of a prompt, each DP rank replays a graph of its own or runs
// eagerly.
namespace shunter {

/// The most tokens of a graph with chunks. A longer step takes the GPU longer than its launches take the
/// host.
inline constexpr int kMostGraphTokens = 512;

/// What a graph fixes. Its batch is the decode spans, the prefill spans, and then tokens of padding.
struct GraphShape {
  int decode_rows = 0;
  int prefill_rows = 0;
  int tokens = 0;
  DpMetadata dp_metadata;  // Its counts are upper bounds for the steps that replay the graph.
  int decode_width = 1;
};

/// The shapes to capture, in the same order on every rank.
std::vector<GraphShape> graph_shapes(const Capacity& capacity, int dp_size);

/// The index of the shape that `scheduled` should replay, if any.
std::optional<size_t> choose_graph(std::span<const GraphShape> shapes, const SchedulerOutput& scheduled,
                                   const Capacity& capacity);

/// The tokens that a DP rank's graph sets aside for decoding and padding when `decode_rows` sequences decode
/// beside one chunk.
int tokens_beside_chunk(int decode_rows, const Capacity& capacity);

}  // namespace shunter
