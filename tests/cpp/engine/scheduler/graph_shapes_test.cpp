#include "engine/scheduler/graph_shapes.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "engine/scheduler/dp_scheduler.h"
#include "engine/support/fixtures.h"
#include "engine/support/toy_executor.h"

namespace shunter {
namespace {

constexpr Capacity kDefaults{
    .sequence_length = 4096, .sequences = 256, .step_tokens = 4096, .pages = 512, .graph_chunk_tokens = 4096};

/// The decode rows and tokens of the graph that one of 4 DP ranks replays, or zeros. The others have
/// `other_tokens` between them.
std::pair<int, int> graph_for(int decoding, const std::vector<int>& chunks, int other_tokens,
                              const Capacity& capacity = kDefaults) {
  SchedulerOutput scheduled{.rows = std::vector(decoding, ScheduledRow{.token_count = 1}),
                            .decode_count = decoding,
                            .token_count = decoding,
                            .most_decode_rows = chunks.empty() && other_tokens == 0 ? decoding : 0};
  for (const int tokens : chunks) {
    scheduled.rows.push_back({.token_count = tokens});
    scheduled.token_count += tokens;
  }
  scheduled.dp_metadata = {
      .tokens = scheduled.token_count + other_tokens,
      .prefill_mode = std::max(scheduled.token_count, other_tokens / 3) > capacity.sequences,
      .spans = std::ssize(scheduled.rows)};
  const std::vector<GraphShape> shapes = graph_shapes(capacity, 4);
  const std::optional<size_t> index = choose_graph(shapes, scheduled, capacity);
  return index ? std::pair(shapes[*index].decode_rows, shapes[*index].tokens) : std::pair(0, 0);
}

TEST(GraphShapes, ADpRankTakesTheSmallestGraphThatHoldsItsBatch) {
  EXPECT_EQ(graph_for(5, {}, 0), std::pair(6, 6));
  EXPECT_EQ(graph_for(130, {}, 0), std::pair(160, 160));
  EXPECT_EQ(graph_for(193, {}, 0), std::pair(224, 224));
  for (const int others : {200, 700, 12000}) EXPECT_EQ(graph_for(12, {}, others), std::pair(16, 16));
  EXPECT_EQ(graph_for(12, {111}, 36), std::pair(16, 128));
  EXPECT_EQ(graph_for(12, {112}, 200), std::pair(16, 256));
  EXPECT_EQ(graph_for(12, {100, 12}, 36), std::pair(16, 128));
  EXPECT_EQ(graph_for(30, {479}, 1000), std::pair(32, 512));
}

TEST(GraphShapes, LongTinyOrManyChunksRunEagerly) {
  const std::pair eager(0, 0);
  EXPECT_EQ(graph_for(3, {600}, 100), eager);
  EXPECT_EQ(graph_for(0, {3}, 3), eager);
  EXPECT_EQ(graph_for(3, {20, 20, 20}, 100), eager);
  Capacity mla = kDefaults;
  mla.graph_chunk_tokens = 192;
  EXPECT_EQ(graph_for(3, {192}, 100, mla), std::pair(16, 256));
  EXPECT_EQ(graph_for(3, {193}, 100, mla), eager);
}

TEST(GraphShapes, AreFewAtAnyNumberOfDpRanks) {
  for (const int dp_size : {1, 4, 8, 64}) EXPECT_LE(graph_shapes(kDefaults, dp_size).size(), 64) << dp_size;
}

void expect_within_buffers(const GraphShape& shape, const Capacity& capacity, int dp_size) {
  const int decode_tokens = capacity.sequences * capacity.decode_width();
  EXPECT_LE(shape.decode_rows + shape.prefill_rows, capacity.sequences);
  EXPECT_LE(shape.decode_rows * capacity.decode_width() + shape.prefill_rows, shape.tokens);
  const int most = shape.dp_metadata.prefill_mode ? capacity.step_tokens : decode_tokens;
  EXPECT_LE(shape.tokens, most);
  EXPECT_LE(shape.dp_metadata.tokens, int64_t{dp_size} * most);
  EXPECT_LE(shape.dp_metadata.spans, int64_t{dp_size} * capacity.sequences);
  EXPECT_TRUE(!shape.dp_metadata.prefill_mode || capacity.step_tokens > decode_tokens);
}

/// Returns how many DP ranks replay a chunk.
int expect_agreement(std::span<const GraphShape> shapes, const std::vector<SchedulerOutput>& step,
                     const Capacity& capacity) {
  int replayed_chunks = 0;
  std::set<std::pair<bool, bool>> protocols;
  for (const SchedulerOutput& scheduled : step) {
    const std::optional<size_t> index = choose_graph(shapes, scheduled, capacity);
    const bool has_chunks = std::ssize(scheduled.rows) > scheduled.decode_count;
    EXPECT_TRUE(index || has_chunks);
    const DpMetadata& used = index ? shapes[*index].dp_metadata : scheduled.dp_metadata;
    protocols.emplace(used.prefill_mode, used.micro_batch_tokens > 0);
    EXPECT_GE(used.tokens, scheduled.dp_metadata.tokens);
    EXPECT_GE(used.spans, scheduled.dp_metadata.spans);
    replayed_chunks += index && has_chunks ? 1 : 0;
  }
  EXPECT_EQ(protocols.size(), 1);
  return replayed_chunks;
}

TEST(GraphShapes, DpRanksAgreeOnTheAllToAllAndThoseThatOnlyDecodeAlwaysReplay) {
  int replayed_chunks = 0;
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const int dp_size = 1 + up_to(8);
    Capacity capacity{.sequence_length = 512,
                      .sequences = up_to(seed % 2 == 0 ? 6 : 200),
                      .pages = 256,
                      .drafts = seed % 3,
                      .micro_batch_threshold = seed % 4,
                      .graph_chunk_tokens = up_to(400)};
    capacity.step_tokens = capacity.sequences * capacity.decode_width() + seed % 5 * up_to(150);
    const std::vector<GraphShape> shapes = graph_shapes(capacity, dp_size);
    for (const GraphShape& shape : shapes) expect_within_buffers(shape, capacity, dp_size);

    DpScheduler scheduler(dp_size, capacity);
    ToyExecutor executor(capacity, dp_size);
    std::vector<Output> outputs;
    for (int turn = 0; turn < 60; ++turn) {
      if (random() % 2 == 0) scheduler.add(toy_sequence(turn, random_prompt(up_to(300), turn), up_to(40)));
      const auto plans = scheduler.schedule();
      if (plans.empty()) continue;
      replayed_chunks += expect_agreement(shapes, make_scheduler_outputs(plans, capacity), capacity);
      executor.launch(plans);
      scheduler.update_from_output(executor.collect(), outputs);
    }
  }
  EXPECT_GT(replayed_chunks, 200);
}

}  // namespace
}  // namespace shunter
