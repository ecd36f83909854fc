// Mixed steps from padded graphs, against the same steps run eagerly. A CPU replays a graph by running it
// again, so there the padding is tested in float32.

#include <gmock/gmock.h>

#include "device/device.h"
#include "engine/executor/distributed_executor.h"
#include "engine/scheduler/dp_scheduler.h"
#include "engine/scheduler/graph_shapes.h"
#include "engine/scheduler/request_check.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

struct StaggeredRun {
  std::vector<Completion> completions;
  int replayed_chunks = 0;
  int replays_beside_eager_ranks = 0;

  void count_replays(const std::vector<SchedulerOutput>& step, const Capacity& capacity) {
    const std::vector<GraphShape> shapes = graph_shapes(capacity, static_cast<int>(step.size()));
    int replays = 0;
    for (const SchedulerOutput& scheduled : step) {
      if (!choose_graph(shapes, scheduled, capacity)) continue;
      ++replays;
      replayed_chunks += std::ssize(scheduled.rows) > scheduled.decode_count ? 1 : 0;
    }
    replays_beside_eager_ranks += replays < std::ssize(step) ? replays : 0;
  }
};

/// Each element is the step at which a request arrives and its prompt's length. Some share a prefix.
constexpr std::array<std::pair<int, int>, 11> kArrivals{
    {{0, 130}, {1, 1}, {2, 63}, {2, 40}, {4, 150}, {6, 17}, {6, 9}, {6, 30}, {6, 65}, {6, 2}, {9, 135}}};

/// The test is the engine loop, so every run has the same steps.
StaggeredRun run_staggered(const EngineOptions& options, bool replays_graphs) {
  EngineSettings settings = resolve_settings(options);
  settings.device.replays_graphs = replays_graphs;
  const auto executor =
      DistributedExecutor::start(settings, std::make_shared<RequestQueue>(QueueLimits()), nullptr);
  DpScheduler scheduler(options.data_parallel_size, executor->capacity(), settings.cache);
  StaggeredRun run{.completions = std::vector<Completion>(kArrivals.size())};
  std::vector<Output> outputs;
  size_t next = 0;
  for (int step = 0; next < kArrivals.size() || !scheduler.idle(); ++step) {
    for (; next < kArrivals.size() && kArrivals[next].first == step; ++next) {
      Sequence sequence =
          check_requests(
              {{random_prompt(kArrivals[next].second, next % 5), {.max_tokens = 12, .seed = next}}},
              executor->info())
              .front();
      sequence.id = static_cast<RequestId>(next);
      scheduler.add(std::move(sequence));
    }
    const auto plans = scheduler.schedule();
    if (!plans.empty()) {
      run.count_replays(make_scheduler_outputs(plans, executor->capacity()), executor->capacity());
      executor->launch(plans);
    }
    if (plans.empty() || scheduler.steps_in_flight() == executor->depth())
      scheduler.update_from_output(executor->collect(), outputs);
  }
  for (const Output& output : outputs) {
    run.completions[output.request].tokens.push_back(output.token);
    run.completions[output.request].logprobs.push_back(output.logprob);
  }
  return run;
}

class GraphsTest : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    options.data_parallel_size = 2;
    options.max_num_seqs = 8;
    options.max_num_batched_tokens = 160;
    options.kv_cache_memory_bytes = 64 << 20;
    if (!on_gpu()) return;
    if (!cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
    options.device = "cuda";
    options.dtype = "bfloat16";
    options.distributed_timeout_seconds = 10;
  }

  static bool on_gpu() { return std::get<0>(GetParam()) == "cuda"; }

  void expect_eager_answers() const {
    const StaggeredRun replayed = run_staggered(options, true);
    expect_alike(replayed.completions, run_staggered(options, false).completions, !on_gpu(), 0.05F);
    EXPECT_GT(replayed.replayed_chunks, 2);
    EXPECT_GT(replayed.replays_beside_eager_ranks, 0);
  }

  ModelFolder folder{family_config(std::get<1>(GetParam()), on_gpu())};
  EngineOptions options = folder.options("dummy");
};

TEST_P(GraphsTest, DpRanksReplayDifferentGraphsOrNone) {
  for (const int drafts : {0, 2}) {
    options.num_speculative_tokens = drafts;
    expect_eager_answers();
  }
}

TEST_P(GraphsTest, SoDoTheyWhenNgramDraftsComeAndGo) {
  options.num_speculative_tokens = 2;
  options.prompt_lookup_min = options.prompt_lookup_max = 1;
  expect_eager_answers();
}

// With this many slots, short chunks travel in decode mode, and with two nodes long ones go through relays.
TEST_P(GraphsTest, SoDoTheyWithDraftsAndMicroBatchesBetweenNodes) {
  options.tensor_parallel_size = options.ranks_per_node = 2;
  options.transport = "local";
  options.dbo_decode_token_threshold = 4;
  options.num_speculative_tokens = 1;
  options.max_num_seqs = 64;
  expect_eager_answers();
}

INSTANTIATE_TEST_SUITE_P(On, GraphsTest,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("qwen3_moe", "deepseek_v3", "qwen3_5_moe_text")),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

}  // namespace
}  // namespace shunter
