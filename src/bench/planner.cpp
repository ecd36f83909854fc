#include "bench/planner.h"

#include <ctime>
#include <random>

#include "engine/executor/engine_loop.h"
#include "engine/executor/output_aggregator.h"
#include "engine/scheduler/request_check.h"
#include "engine/scheduler/scheduler_output.h"

namespace shunter::bench {
namespace {

constexpr int kOwnPromptTokens = 200;
/// A request holds its slot for about this many steps more than it makes tokens.
constexpr int kIdleSlotSteps = 3;
/// A step's masks reach the engine loop in this many batches.
constexpr size_t kMaskBatches = 16;

double thread_cpu_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

void add_cpu_time(double& total, const auto& work) {
  const double start = thread_cpu_seconds();
  work();
  total += thread_cpu_seconds() - start;
}

/// Does what DistributedExecutor does if every rank is on another node, and sends nothing.
class InstantRanks final : public Executor {
 public:
  InstantRanks(int dp_ranks, const Capacity& capacity)
      : layout_{1, dp_ranks}, capacity_(capacity), aggregator_(layout_, 0, 0) {}

  [[nodiscard]] int depth() const override { return kStepsInFlight; }
  void launch(std::span<const StepPlan* const> plans) override {
    std::vector<size_t>& rows = rows_.emplace_back();
    for (const SchedulerOutput& scheduled : make_scheduler_outputs(plans, capacity_)) {
      message_ = encode(static_cast<int32_t>(rows.size()), scheduled);
      rows.push_back(scheduled.rows.size());
    }
  }
  void send_masks(std::vector<LateMasks> masks) override { unsent_masks_.push_back(std::move(masks)); }
  [[nodiscard]] bool oldest_is_done() const override { return aggregator_.oldest_is_complete(); }
  StepResult collect() override {
    if (!oldest_is_done()) finish_oldest();
    rows_.pop_front();
    return join_outputs(aggregator_.take(ShutdownState(), Seconds(1)), layout_, capacity_);
  }

  /// Does the ranks' and the links' part of the oldest step, if there is one.
  void finish_oldest() {
    if (rows_.empty() || oldest_is_done()) return;
    add_cpu_time(link_seconds, [&] {
      for (const std::vector<LateMasks>& batch : std::exchange(unsent_masks_, {})) {
        for (const LateMasks& late : batch) message_ = encode(late);
      }
    });
    for (int rank = 0; rank < layout_.data; ++rank) {
      RunnerOutput output{.rank = rank, .sampled = std::vector<Sampled>(rows_.front()[rank])};
      for (Sampled& sampled : output.sampled) sampled.token = static_cast<int32_t>(random_() % 1000) + 1;
      const Bytes message = encode(output);
      add_cpu_time(link_seconds, [&] { aggregator_.add(decode_runner_output(message)); });
    }
  }

  double link_seconds = 0;

 private:
  Layout layout_;
  Capacity capacity_;
  OutputAggregator aggregator_;
  std::deque<std::vector<size_t>> rows_;  // [step in flight][DP rank]
  std::vector<std::vector<LateMasks>> unsent_masks_;
  Bytes message_;
  std::minstd_rand random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs must be alike.
};

/// Plays the front end, and times the engine loop's turns.
class PlannerRun {
 public:
  PlannerRun(const PlannerCase& shape, const Capacity& capacity)
      : shape_(shape),
        capacity_(capacity),
        scheduler_(shape.dp_ranks, capacity),
        ranks_(shape.dp_ranks, capacity) {}

  PlannerFigures measure(int max_tokens) {
    submit(shape_.dp_ranks, 1);  // One goes to each DP rank, and leaves the system prompt in its cache.
    do step();
    while (!scheduler_.idle());
    const auto run = [&](int steps) {
      for (; steps > 0; --steps) {
        submit(shape_.arrivals, max_tokens);
        step();
      }
    };
    run(max_tokens + kIdleSlotSteps);

    totals_ = {};
    ranks_.link_seconds = 0;
    const EngineStats before = scheduler_.stats();
    run(shape_.steps);
    const EngineStats after = scheduler_.stats();
    require(after.preemptions == 0 && after.steps - before.steps == shape_.steps, "the planner ran ",
            after.steps - before.steps, " of ", shape_.steps, " steps, with ", after.preemptions,
            " preemptions");
    return {.loop_seconds = totals_.loop_seconds / shape_.steps,
            .link_seconds = ranks_.link_seconds / shape_.steps,
            .tokens = totals_.tokens / shape_.steps,
            .masks = totals_.masks / shape_.steps,
            .cached_share =
                static_cast<double>(after.cached_prompt_tokens - before.cached_prompt_tokens) /
                static_cast<double>(std::max<int64_t>(after.prompt_tokens - before.prompt_tokens, 1))};
  }

 private:
  void submit(int count, int max_tokens) {
    std::vector<Request> requests(count);
    for (Request& request : requests) {
      request.prompt.assign(shape_.system_tokens, 1);
      for (int own = 0; own < kOwnPromptTokens; ++own)
        request.prompt.push_back(static_cast<int32_t>(random_() % shape_.vocabulary));
      request.sampling = {.max_tokens = max_tokens, .seed = 0, .stop_token_ids = {0}};
      guided_due_ += shape_.guided_share;
      if (guided_due_ < 1) continue;
      --guided_due_;
      request.mask.assign(capacity_.mask_words, ~0U);
    }
    queue_.submit(check_requests(
        std::move(requests), {.vocab_size = shape_.vocabulary, .max_model_len = capacity_.sequence_length}));
  }

  /// Launches a step, sends the masks of the one before it, and collects that one.
  void step() {
    turn();
    if (scheduler_.steps_in_flight() < kStepsInFlight) turn();
    for (size_t index = 0; index < asking_.size(); ++index) {
      queue_.guide({asking_[index], std::make_shared<const TokenMasks>(capacity_.mask_words, ~0U)});
      if ((index + 1) % ceil_div(asking_.size(), kMaskBatches) == 0) turn();
    }
    totals_.masks += static_cast<double>(asking_.size());
    ranks_.finish_oldest();
    turn();
    asking_.clear();
    for (const Output& output : queue_.poll(Seconds(0))) {
      ++totals_.tokens;
      if (output.next_drafts) asking_.push_back(output.request);
    }
  }

  void turn() {
    queue_.wake_loop();
    add_cpu_time(totals_.loop_seconds, [&] { turns_.take_turn(); });
  }

  PlannerCase shape_;
  Capacity capacity_;
  RequestQueue queue_{{.waiting_requests = INT_MAX}};
  DpScheduler scheduler_;
  InstantRanks ranks_;
  LoopTurns turns_{queue_, scheduler_, ranks_};
  std::minstd_rand random_{2};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  double guided_due_ = 0;
  std::vector<RequestId> asking_;  // The requests whose masks the last step asked for.
  PlannerFigures totals_;
};

}  // namespace

PlannerFigures measure_planner(const PlannerCase& shape) {
  require<InvalidInput>(shape.dp_ranks > 0 && shape.requests_each > 0 && shape.arrivals > 0 &&
                            shape.steps > 0 && shape.system_tokens >= 0 && shape.vocabulary > 0,
                        "the planner's sizes must be positive");
  const int64_t slots = int64_t{shape.dp_ranks} * shape.requests_each;
  const int64_t max_tokens = slots / shape.arrivals - kIdleSlotSteps;
  require<InvalidInput>(max_tokens > 0, shape.arrivals, " arrivals a step are too many for ", slots,
                        " requests");
  const int64_t own_tokens = kOwnPromptTokens + max_tokens;
  const int64_t held_tokens = slots * (shape.system_tokens + own_tokens);
  require<InvalidInput>(held_tokens < INT_MAX, "the requests would hold ", held_tokens,
                        " tokens, but the limit is ", INT_MAX);

  const int prompts_each = ceil_div(shape.arrivals, shape.dp_ranks);
  // There are no spare pages to speak of, so that new pages evict cached ones, as in a server that has run
  // for long.
  const Capacity capacity{
      .sequence_length = static_cast<int>(shape.system_tokens + own_tokens),
      .sequences = shape.requests_each,
      .step_tokens = shape.requests_each + prompts_each * (kOwnPromptTokens + kPageTokens),
      .pages = static_cast<int>(shape.system_tokens / kPageTokens +
                                shape.requests_each * (own_tokens / kPageTokens + 2)),
      .mask_words = ceil_div(shape.vocabulary, 32)};
  return PlannerRun(shape, capacity).measure(static_cast<int>(max_tokens));
}

}  // namespace shunter::bench
