#include "engine/cluster.h"

#include <numeric>

#include "base/log.h"
#include "engine/patience.h"

namespace shunter {
namespace {

/// What all nodes must have in common.
std::vector<std::string> settings_of(const EngineOptions& options, const ModelPlan& model) {
  // The sample spares nodes a long load, and reaches experts that only one of them loads.
  uint64_t sample = 0;
  for (const WeightFiles* weights : model.files()->all_weights())
    sample += options.nnodes > 1 ? sample_checksum(weights->tensors) : 0;
  return {text("nnodes ", options.nnodes),
          text("role ", options.role == EngineRole::kBoth      ? "unset"
                        : options.role == EngineRole::kPrefill ? "prefill"
                                                               : "decode"),
          text("tensor_parallel_size ", options.tensor_parallel_size),
          text("data_parallel_size ", options.data_parallel_size),
          text("ranks_per_node ", options.ranks_per_node),
          text("transport ", options.transport),
          text("device ", options.device),
          text("dtype ", options.dtype),
          text("kv_cache_dtype ", options.kv_cache_dtype),
          text("quantization ", options.quantization.empty() ? "unset" : options.quantization),
          text("num_speculative_tokens ", options.num_speculative_tokens),
          text("synthetic_acceptance_rate ",
               options.synthetic_acceptance_rate ? text(*options.synthetic_acceptance_rate) : "unset"),
          text("enable_dbo ", !options.enable_dbo   ? "unset"
                              : *options.enable_dbo ? "on"
                                                    : "off"),
          text("dbo_decode_token_threshold ", options.dbo_decode_token_threshold),
          text("load_format ", options.load_format),
          text("max_model_len ", options.max_model_len),
          text("max_num_seqs ", options.max_num_seqs),
          text("max_num_batched_tokens ", options.max_num_batched_tokens),
          text("enforce_eager ", options.enforce_eager ? "on" : "off"),
          text("a config.json with checksum ", std::hex, model.files()->config_checksum()),
          text("weights whose sample has checksum ", std::hex, sample)};
}

std::vector<int> numbers(int first, int end) {
  std::vector<int> all(std::max(end - first, 0));
  std::iota(all.begin(), all.end(), first);
  return all;
}

}  // namespace

std::unique_ptr<Cluster> Cluster::start(const EngineOptions& options, std::shared_ptr<Mailbox> mailbox) {
  const int ranks_each = options.tensor_parallel_size * options.data_parallel_size / options.nnodes;
  // First, so that a broken checkpoint or a bad layout waits for no one.
  std::unique_ptr<ModelPlan> plan = plan_model(options, options.node_rank * ranks_each);
  for (const std::string& warning : plan->files()->unknown_key_warnings()) log_warning(warning);
  Links links = meet_nodes(options, settings_of(options, *plan), [&] {
    if (options.on_progress) options.on_progress(0, plan->weight_bytes() * ranks_each);
  });
  auto cluster = std::make_unique<Cluster>(options, std::move(links), *plan, std::move(mailbox));
  try {
    std::tie(cluster->info_, cluster->capacity_) = cluster->crew_.load(options, std::move(plan));
  } catch (const std::exception&) {
    // Unless a rank failed first, the exception is the caller's own, which other threads must not touch.
    cluster->ending_.fail(
        std::make_exception_ptr(Error(text("node ", options.node_rank, " was interrupted"))));
    const PatientThread ending(kShutdownPatience, [owned = std::move(cluster)]() mutable { owned.reset(); });
    throw;
  }
  return cluster;
}

Cluster::Cluster(const EngineOptions& options, Links links, const ModelPlan& model,
                 std::shared_ptr<Mailbox> mailbox)
    : layout_{options.tensor_parallel_size, options.data_parallel_size},
      // A CPU's step is long beside planning one, and planning ahead would keep new requests out for longer.
      depth_(options.device == "cpu" ? 1 : kStepsInFlight),
      // A CPU's step may be slow, but each of its waits has a deadline.
      step_timeout_(options.device == "cpu" ? Seconds::max() : Seconds(options.step_timeout_seconds)),
      nodes_(options, std::move(links), ending_),
      muster_(nodes_, ending_, Seconds(options.startup_timeout_seconds)),
      reports_(std::make_shared<Reports>(layout_, model.layers_with_draft(), model.config().experts.count)),
      desk_(std::move(mailbox), options.role, layout_.tensor),
      crew_(
          nodes_, muster_, ending_,
          [this](StepReport report) {
            nodes_.leads() ? reports_->file(std::move(report))
                           : nodes_.send(0, Topic::kReport, encode(report));
          },
          [this](HandoffReport report) {
            nodes_.leads() ? desk_.hear(std::move(report))
                           : nodes_.send(0, Topic::kHandoffReport, encode(report));
          }) {
  nodes_.listen([this](const Message& message) { hear(message); });
}

void Cluster::hear(const Message& message) {
  if (message.topic == Topic::kReport) return reports_->file(decode_report(message.body));
  if (message.topic == Topic::kHandoffReport) return desk_.hear(decode_handoff_report(message.body));
  if (message.topic == Topic::kHandoffCommand) return give_to_own_ranks(decode_handoff_command(message.body));
  if (message.topic != Topic::kOrder) return muster_.hear(message);
  auto [replica, order] = decode_order(message.body);
  give_to_own_ranks(replica, std::move(order));
}

void Cluster::launch(std::span<const StepPlan* const> plans) {
  std::vector<StepOrder> orders = orders_for(plans, capacity_);
  // From the last, because other nodes' orders have further to go.
  for (int replica = layout_.data - 1; replica >= 0; --replica) {
    for (const int node : other_nodes(replica))
      nodes_.send(node, Topic::kOrder, encode(replica, orders[replica]));
    give_to_own_ranks(replica, std::move(orders[replica]));
  }
}

void Cluster::run_errand(const Errand& errand) {
  desk_.note(errand);
  const HandoffCommand& command = errand.command;
  if (command.ticket == 0) return;
  for (const int node : other_nodes(command.replica))
    nodes_.send(node, Topic::kHandoffCommand, encode(command));
  give_to_own_ranks(command);
}

std::vector<int> Cluster::own_ranks(int replica) const {
  return numbers(std::max(replica * layout_.tensor, nodes_.first_rank()),
                 std::min((replica + 1) * layout_.tensor, nodes_.first_rank() + nodes_.ranks_each()));
}

std::vector<int> Cluster::other_nodes(int replica) const {
  return numbers(std::max(replica * layout_.tensor / nodes_.ranks_each(), 1),
                 ceil_div((replica + 1) * layout_.tensor, nodes_.ranks_each()));
}

void Cluster::give_to_own_ranks(const HandoffCommand& command) {
  for (const int rank : own_ranks(command.replica)) crew_.give(rank, command);
}

void Cluster::give_to_own_ranks(int replica, StepOrder order) {
  const auto shared = std::make_shared<const StepOrder>(std::move(order));
  for (const int rank : own_ranks(replica)) crew_.give(rank, shared);
}

StepResult Cluster::collect() {
  std::vector<StepReport> reports = reports_->take(ending_, step_timeout_);
  StepResult result;
  for (const StepReport& report : reports) {
    result.experts_touched += report.experts_touched;
    require_agreement(reports[report.rank - report.rank % layout_.tensor], report);
  }
  for (int rank = 0; rank < layout_.ranks(); rank += layout_.tensor) {
    result.sampled.push_back(std::move(reports[rank].sampled));
    result.prompts.push_back(std::move(reports[rank].prompts));
  }
  return result;
}

/// Each rank of a replica samples for itself. Should they ever part, the answers would be wrong from there
/// on.
void Cluster::require_agreement(const StepReport& first, const StepReport& other) {
  require(std::ranges::equal(first.sampled, other.sampled, {}, &Sampled::token, &Sampled::token), "rank ",
          other.rank, " sampled other tokens than rank ", first.rank, ", which holds the same requests");
}

}  // namespace shunter
