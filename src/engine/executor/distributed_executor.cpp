#include "engine/executor/distributed_executor.h"

#include <numeric>

#include "base/log.h"
#include "device/trace_range.h"
#include "engine/common/timed_join_thread.h"

namespace shunter {
namespace {

/// Lists what all nodes must have in common.
std::vector<std::string> settings_of(const EngineSettings& settings, const ModelPlan& model) {
  // A sample finds a mismatch before the long load, and covers experts that only one node loads.
  uint64_t sample = 0;
  for (const WeightFiles* weights : model.files()->all_weights())
    sample += settings.nodes.count > 1 ? sample_checksum(weights->tensors) : 0;
  std::vector<std::string> shared = describe_shared_settings(settings);
  shared.push_back(text("a config.json with checksum ", std::hex, model.files()->config_checksum()));
  shared.push_back(text("weights whose sample has checksum ", std::hex, sample));
  return shared;
}

std::vector<int> numbers(int first, int end) {
  std::vector<int> all(std::max(end - first, 0));
  std::iota(all.begin(), all.end(), first);
  return all;
}

}  // namespace

std::unique_ptr<DistributedExecutor> DistributedExecutor::start(const EngineSettings& settings,
                                                                std::shared_ptr<RequestQueue> queue,
                                                                const Progress& on_progress) {
  const int ranks_each = settings.nodes.ranks_each;
  // The model is planned first, so that a broken checkpoint or a bad layout waits for no other node.
  std::unique_ptr<ModelPlan> plan = plan_model(settings, settings.nodes.rank * ranks_each);
  for (const std::string& warning : plan->files()->unknown_key_warnings()) log_warning(warning);
  Links links = connect_nodes(settings.nodes, settings_of(settings, *plan), [&] {
    if (on_progress) on_progress(0, plan->weight_bytes() * ranks_each);
  });
  auto executor = std::make_unique<DistributedExecutor>(settings, std::move(links), *plan, std::move(queue));
  try {
    std::tie(executor->info_, executor->capacity_) =
        executor->workers_.load(settings, std::move(plan), on_progress);
  } catch (const std::exception&) {
    // Unless a rank failed first, the exception is the caller's own, which other threads must not touch.
    executor->shutdown_.fail(
        std::make_exception_ptr(Error(text("node ", settings.nodes.rank, " was interrupted"))));
    const TimedJoinThread teardown(kShutdownTimeout,
                                   [owned = std::move(executor)]() mutable { owned.reset(); });
    throw;
  }
  return executor;
}

DistributedExecutor::DistributedExecutor(const EngineSettings& settings, Links links, const ModelPlan& model,
                                         std::shared_ptr<RequestQueue> queue)
    : layout_(settings.parallel.layout),
      // A CPU's step is long beside planning one, and planning ahead would keep new requests out for longer.
      depth_(settings.device.is_gpu() ? kStepsInFlight : 1),
      step_timeout_(settings.device.step_timeout),
      nodes_(settings.nodes, std::move(links), shutdown_),
      bootstrap_(nodes_, shutdown_, settings.nodes.startup_timeout),
      aggregator_(std::make_shared<OutputAggregator>(layout_, model.layers_with_draft(),
                                                     model.config().experts.count)),
      tracker_(std::move(queue), settings.kv_transfer.role, layout_.tensor),
      workers_(
          nodes_, bootstrap_, shutdown_,
          [this](RunnerOutput output) {
            nodes_.leads() ? aggregator_->add(std::move(output))
                           : nodes_.send(0, MessageType::kRunnerOutput, encode(output));
          },
          [this](ConnectorOutput output) {
            nodes_.leads() ? tracker_.on_output(std::move(output))
                           : nodes_.send(0, MessageType::kConnectorOutput, encode(output));
          }) {
  nodes_.listen([this](const Message& message) { on_message(message); });
}

void DistributedExecutor::on_message(const Message& message) {
  if (message.type == MessageType::kRunnerOutput) return aggregator_->add(decode_runner_output(message.body));
  if (message.type == MessageType::kConnectorOutput)
    return tracker_.on_output(decode_connector_output(message.body));
  if (message.type == MessageType::kConnectorCommand)
    return send_to_own_ranks(decode_connector_command(message.body));
  if (message.type != MessageType::kSchedulerOutput) return bootstrap_.on_message(message);
  auto [dp_rank, scheduled] = decode_scheduler_output(message.body);
  send_to_own_ranks(dp_rank, std::move(scheduled));
}

void DistributedExecutor::launch(std::span<const StepPlan* const> plans) {
  const TraceRange range("send_scheduler_output");
  std::vector<SchedulerOutput> scheduler_outputs = make_scheduler_outputs(plans, capacity_);
  // The last DP rank goes first, because messages to other nodes have further to go.
  for (int dp_rank = layout_.data - 1; dp_rank >= 0; --dp_rank) {
    for (const int node : other_nodes(dp_rank))
      nodes_.send(node, MessageType::kSchedulerOutput, encode(dp_rank, scheduler_outputs[dp_rank]));
    send_to_own_ranks(dp_rank, std::move(scheduler_outputs[dp_rank]));
  }
}

void DistributedExecutor::run_transfer_command(const TransferCommand& transfer_command) {
  tracker_.on_command(transfer_command);
  const ConnectorCommand& command = transfer_command.command;
  if (command.transfer_id == 0) return;
  for (const int node : other_nodes(command.dp_rank))
    nodes_.send(node, MessageType::kConnectorCommand, encode(command));
  send_to_own_ranks(command);
}

std::vector<int> DistributedExecutor::own_ranks(int dp_rank) const {
  return numbers(std::max(dp_rank * layout_.tensor, nodes_.first_rank()),
                 std::min((dp_rank + 1) * layout_.tensor, nodes_.first_rank() + nodes_.ranks_each()));
}

std::vector<int> DistributedExecutor::other_nodes(int dp_rank) const {
  return numbers(std::max(dp_rank * layout_.tensor / nodes_.ranks_each(), 1),
                 ceil_div((dp_rank + 1) * layout_.tensor, nodes_.ranks_each()));
}

void DistributedExecutor::send_to_own_ranks(const ConnectorCommand& command) {
  for (const int rank : own_ranks(command.dp_rank)) workers_.send(rank, command);
}

void DistributedExecutor::send_to_own_ranks(int dp_rank, SchedulerOutput scheduled) {
  const auto shared = std::make_shared<const SchedulerOutput>(std::move(scheduled));
  for (const int rank : own_ranks(dp_rank)) workers_.send(rank, shared);
}

StepResult DistributedExecutor::collect() {
  const TraceRange range("wait_for_output");
  std::vector<RunnerOutput> outputs = aggregator_->take(shutdown_, step_timeout_);
  StepResult result;
  for (const RunnerOutput& output : outputs) {
    result.experts_touched += output.experts_touched;
    require_agreement(outputs[output.rank - output.rank % layout_.tensor], output);
  }
  for (int rank = 0; rank < layout_.ranks(); rank += layout_.tensor) {
    result.sampled.push_back(std::move(outputs[rank].sampled));
    result.prompts.push_back(std::move(outputs[rank].prompts));
  }
  return result;
}

/// Each TP rank samples for itself. If two ever differed, the answers would be wrong from there on.
void DistributedExecutor::require_agreement(const RunnerOutput& first, const RunnerOutput& other) {
  require(std::ranges::equal(first.sampled, other.sampled, {}, &Sampled::token, &Sampled::token), "rank ",
          other.rank, " sampled other tokens than rank ", first.rank, ", which holds the same requests");
}

}  // namespace shunter
