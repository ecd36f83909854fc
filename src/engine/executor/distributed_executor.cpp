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
    executor->ranks_ = executor->workers_.load(settings, std::move(plan), on_progress);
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
      queue_(std::move(queue)),
      tracker_(queue_, settings.kv_transfer.role, layout_.tensor),
      copy_tracker_(queue_, layout_),
      workers_(
          nodes_, bootstrap_, shutdown_,
          [this](RunnerOutput output) {
            nodes_.leads() ? add_output(std::move(output))
                           : nodes_.send(0, MessageType::kRunnerOutput, encode(output));
          },
          [this](ConnectorOutput output) {
            nodes_.leads() ? tracker_.on_output(std::move(output))
                           : nodes_.send(0, MessageType::kConnectorOutput, encode(output));
          },
          [this](const CopyReport& report) {
            nodes_.leads() ? copy_tracker_.on_report(report)
                           : nodes_.send(0, MessageType::kCopyReport, pack(report));
          }) {
  for (int node = 0; nodes_.leads() && node < nodes_.count(); ++node) outboxes_.emplace_back(shutdown_);
  nodes_.listen([this](const Message& message) { on_message(message); });
}

void DistributedExecutor::on_message(const Message& message) {
  if (message.type == MessageType::kRunnerOutput) return add_output(decode_runner_output(message.body));
  if (message.type == MessageType::kConnectorOutput)
    return tracker_.on_output(decode_connector_output(message.body));
  if (message.type == MessageType::kConnectorCommand)
    return send_to_own_ranks(decode_connector_command(message.body));
  if (message.type == MessageType::kLateMasks) return send_to_own_ranks(decode_late_masks(message.body));
  if (message.type == MessageType::kCopyCommand) return send_to_own_ranks(decode_copy_command(message.body));
  if (message.type == MessageType::kCopyReport) {
    CopyReport report;
    unpack(message.body, report);
    return copy_tracker_.on_report(report);
  }
  if (message.type != MessageType::kSchedulerOutput) return bootstrap_.on_message(message);
  auto [dp_rank, scheduled] = decode_scheduler_output(message.body);
  send_to_own_ranks(dp_rank, std::make_shared<const SchedulerOutput>(std::move(scheduled)));
}

void DistributedExecutor::add_output(RunnerOutput output) {
  if (aggregator_->add(std::move(output))) queue_->wake_loop();
}

void DistributedExecutor::launch(std::span<const StepPlan* const> plans) {
  const TraceRange range("send_scheduler_output");
  std::vector<SchedulerOutput> scheduler_outputs = make_scheduler_outputs(plans, capacity());
  // Ranks on one GPU share its queues, so a copy could be stuck behind a kernel that waits for its rank.
  for (int dp_rank = 0; info().ranks_per_device > 1 && info().device == "cuda" && dp_rank < layout_.data;
       ++dp_rank) {
    if (const std::vector<CopyId>& jobs = scheduler_outputs[dp_rank].awaited_copies; !jobs.empty())
      copy_tracker_.await(dp_rank, jobs, shutdown_, step_timeout_);
  }
  // The last DP rank goes first, because messages to other nodes have further to go.
  for (int dp_rank = layout_.data - 1; dp_rank >= 0; --dp_rank) {
    const auto scheduled = std::make_shared<const SchedulerOutput>(std::move(scheduler_outputs[dp_rank]));
    for (const int node : other_nodes(dp_rank)) {
      outboxes_[node].post([this, node, dp_rank, scheduled] {
        nodes_.send(node, MessageType::kSchedulerOutput, encode(dp_rank, *scheduled));
      });
    }
    send_to_own_ranks(dp_rank, scheduled);
  }
}

void DistributedExecutor::send_masks(std::vector<LateMasks> masks) {
  const auto shared = std::make_shared<const std::vector<LateMasks>>(std::move(masks));
  std::vector<std::vector<const LateMasks*>> by_node(nodes_.count());
  for (const LateMasks& late : *shared) {
    const int first = late.dp_rank * layout_.tensor;
    for (int node = first / nodes_.ranks_each(); node * nodes_.ranks_each() < first + layout_.tensor; ++node)
      by_node[node].push_back(&late);
  }
  for (int node = 0; node < nodes_.count(); ++node) {
    if (by_node[node].empty()) continue;
    outboxes_[node].post([this, node, shared, own = std::move(by_node[node])] {
      for (const LateMasks* late : own)
        node == 0 ? send_to_own_ranks(*late) : nodes_.send(node, MessageType::kLateMasks, encode(*late));
    });
  }
}

void DistributedExecutor::run_transfer_command(const TransferCommand& transfer_command) {
  tracker_.on_command(transfer_command);
  const ConnectorCommand& command = transfer_command.command;
  if (command.transfer_id == 0) return;
  for (const int node : other_nodes(command.dp_rank))
    outboxes_[node].post(
        [this, node, command] { nodes_.send(node, MessageType::kConnectorCommand, encode(command)); });
  send_to_own_ranks(command);
}

void DistributedExecutor::run_copies(const CopyCommand& command) {
  copy_tracker_.on_command(command);
  for (const int node : other_nodes(command.dp_rank))
    outboxes_[node].post(
        [this, node, command] { nodes_.send(node, MessageType::kCopyCommand, encode(command)); });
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

void DistributedExecutor::send_to_own_ranks(const CopyCommand& command) {
  for (const int rank : own_ranks(command.dp_rank)) workers_.send(rank, command);
}

void DistributedExecutor::send_to_own_ranks(int dp_rank,
                                            const std::shared_ptr<const SchedulerOutput>& scheduled) {
  for (const int rank : own_ranks(dp_rank)) workers_.send(rank, scheduled);
}

void DistributedExecutor::send_to_own_ranks(const LateMasks& late) {
  for (const int rank : own_ranks(late.dp_rank)) workers_.send(rank, late.row);
}

StepResult DistributedExecutor::collect() {
  const TraceRange range("wait_for_output");
  return join_outputs(aggregator_->take(shutdown_, step_timeout_), layout_, capacity());
}

}  // namespace shunter
