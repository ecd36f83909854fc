#include "engine/worker/rank.h"

#include <climits>

#include "base/format_names.h"
#include "base/log.h"
#include "engine/common/serialization.h"
#include "engine/kv_transfer/kv_receiver.h"
#include "engine/kv_transfer/kv_sender.h"
#include "engine/worker/memory_plan.h"
#include "ops/attention_backend.h"

namespace shunter {
namespace {

/// The group's own waits each follow an all-gather, so they need not allow for a rank that is slow to load.
constexpr Seconds kLeastConnectingTime{30};

/// This is far more than all sequences' KV transfers can post, so that none fails for a full queue.
constexpr int kHandoffOperations = 1 << 17;

void warn_of_weight_only_gemms(const ModelPlan& plan, const Ops& ops) {
  std::optional<Matrix> weight = plan.first_weight_only();
  if (!weight) return;
  weight->weight_only = false;
  if (ops.select_gemm({*weight, INT_MAX}).input == Format::kPlain) return;
  log_warning(
      "the checkpoint does not declare ", weight->format(),
      " activations, so large batches are multiplied in BF16, which on this GPU is several times slower");
}

}  // namespace

Rank::Rank(const EngineSettings& settings, ModelPlan& plan, WeightLoader& loader,
           const comm::AllGather& all_gather, const Progress& progress)
    : shard_(plan.shard()),
      activations_(plan.shape().activations),
      overlaps_shared_experts_(settings.parallel.overlap_shared_experts),
      placement_(place_rank(settings.device, shard_.rank, all_gather)),
      device_(open_device(settings.device, placement_)),
      stream_(device_->create_stream()),
      ops_(create_ops(*device_, *stream_)) {
  ops_->require_support(plan.shape());
  prepare_attention(*ops_, plan.shape());
  if (shard_.rank == 0) warn_of_weight_only_gemms(plan, *ops_);
  // Ranks that share memory all measure it before any takes its part.
  all_gather({});
  const MemoryUse memory = device_->memory();
  if (shard_.layout.ranks() > 1) join_peers(settings, plan, all_gather);
  capacity_ =
      plan_memory(settings, plan, {memory, placement_.sharers, collectives_ ? collectives_->bytes() : 0});
  capacity_.micro_batch_threshold = info_.dbo_decode_token_threshold;
  agree_on_capacity(memory, all_gather);

  // The cache comes before the weights, whose files could fill a GB200's free memory with page cache.
  scratch_bytes_ = plan.scratch_bytes(capacity_.step_tokens, capacity_.sequences);
  scratch_ = device_->allocate(scratch_bytes_.first + scratch_bytes_.second);
  const int64_t states = capacity_.sequences + capacity_.snapshots;
  cache_bytes_ = capacity_.pages * plan.page_bytes() + states * plan.state_bytes();
  allocate_cache(settings.kv_transfer);
  model_.emplace(plan.load(loader, *device_, *stream_, *ops_, progress));
  agree_on_weights(settings.nodes, *plan.files(), all_gather);
  Arena cache(cache_.get(), cache_bytes_);
  model_->decoder.place_cache(cache, plan.cache_size(capacity_.pages, states));
  stream_->synchronize(Deadline(settings.nodes.startup_timeout));
  progress(plan.weight_bytes(), plan.weight_bytes());

  info_.device = settings.device.name();
  info_.device_name = device_->name();
  info_.dtype = settings.model.dtype_name();
  info_.kv_cache_dtype = settings.model.kv_cache_dtype_name();
  info_.num_speculative_tokens = capacity_.drafts;
  info_.vocab_size = static_cast<int>(plan.shape().vocabulary);
  info_.max_model_len = capacity_.sequence_length;
  info_.max_num_seqs = capacity_.sequences;
  info_.max_num_batched_tokens = capacity_.step_tokens;
  info_.max_prompt_logits = capacity_.prompt_logits;
  info_.weight_bytes = plan.weight_bytes();
  info_.kv_cache_tokens = int64_t{capacity_.pages} * kPageTokens;
  info_.tensor_parallel_size = shard_.layout.tensor;
  info_.data_parallel_size = shard_.layout.data;
  info_.ranks_per_device = placement_.sharers;
  info_.role = settings.kv_transfer.role;
}

void Rank::allocate_cache(const KvTransferSettings& settings) {
  map_obstacle_ = "the decoder has enable_peer_memory_handoff off";
  if (settings.role == EngineRole::kDecode && settings.peer_memory) {
    try {
      shared_cache_ = std::make_unique<SharedCache>(
          open_peer_memory(), SharedLayout{cache_bytes_, capacity_.sequences}, settings.transport.timeout);
      cache_ = {shared_cache_->data(), [](void* /*data*/) {}};
      return;
    } catch (const Error& error) {
      map_obstacle_ = text("the decoder cannot share its cache (", error.what(), ")");
    }
  }
  cache_ = device_->allocate(cache_bytes_);
}

std::unique_ptr<PeerMemory> Rank::open_peer_memory() const {
  return placement_.gpu ? cuda::gpu_peer_memory(*device_, *placement_.gpu) : host_peer_memory();
}

void Rank::open_connector(const EngineSettings& settings, const ModelPlan& plan, ConnectorListener listener,
                          ShutdownState& shutdown) {
  if (settings.kv_transfer.role == EngineRole::kBoth) return;
  const bool sends = settings.kv_transfer.role == EngineRole::kPrefill;
  KvConnector::Setup setup{
      .cache = {.data = static_cast<std::byte*>(cache_.get()),
                .bytes = cache_bytes_,
                .shard = shard_,
                .layers = plan.layers_with_draft(),
                .parts = model_->decoder.cache_parts()},
      .transfer = settings.kv_transfer.transport,
      .model_settings = {text("dtype ", settings.model.dtype_name()),
                         text("kv_cache_dtype ", settings.model.kv_cache_dtype_name()),
                         text("quantization ", settings.model.quantization_name()),
                         capacity_.has_mtp() ? "speculation on" : "speculation off",
                         text("a config.json with checksum ", std::hex, plan.files()->config_checksum()),
                         text("weights with checksum ", std::hex, weights_checksum_)},
      .listener = std::move(listener)};
  setup.transfer.name = text(sends ? "prefiller" : "decoder", " rank ", shard_.rank);
  setup.transfer.gpu = placement_.gpu;
  setup.transfer.max_operations = setup.transfer.max_operations_per_peer = kHandoffOperations;
  setup.hardware = transfer::open_hardware(setup.transfer);
  if (sends) {
    std::unique_ptr<PeerWriter> peer_writer;
    try {
      if (settings.kv_transfer.peer_memory)
        peer_writer = std::make_unique<PeerWriter>(open_peer_memory(), setup.transfer.timeout);
    } catch (const Error& error) {
      log_warning(setup.transfer.name, " can map no decoder's cache: ", error.what());
    }
    connector_ = std::make_unique<KvSender>(std::move(setup), shutdown, std::move(peer_writer));
  } else {
    connector_ = std::make_unique<KvReceiver>(std::move(setup), shutdown, shared_cache_.get(), map_obstacle_);
  }
  info_.handoff_settings = connector_->settings();
}

void Rank::join_host_tier(const EngineSettings& settings, HostPools& pools,
                          const comm::AllGather& all_gather) {
  host_tier_ = pools.join(
      settings,
      {*device_, placement_.gpu, placement_.sharers, shard_, model_->decoder.cache_parts(), capacity_.pages},
      all_gather);
  const HostTierShape& shape = host_tier_.shape;
  const int64_t blocks = int64_t{shape.blocks} * (shard_.layout.data / shape.dp_ranks_each);
  info_.kv_offloading_bytes = blocks * shape.block_bytes;
  info_.kv_offloading_tokens = blocks * kPageTokens;
}

void Rank::join_peers(const EngineSettings& settings, const ModelPlan& plan,
                      const comm::AllGather& all_gather) {
  const ParallelSettings& parallel = settings.parallel;
  const SchedulerSettings& limits = settings.scheduler;
  const comm::Group group({.rank = shard_.rank,
                           .ranks = shard_.layout.ranks(),
                           .all_gather = all_gather,
                           .gpu = placement_.gpu,
                           .sms = placement_.gpu ? device_->processors() : 0,
                           .ranks_per_node = parallel.ranks_per_node.value_or(0),
                           .transfer = parallel.transport,
                           .startup_timeout = std::max(parallel.timeout, kLeastConnectingTime)});
  require<InvalidInput>(group.ranks_per_node() % shard_.layout.tensor == 0,
                        "the ranks of a tensor-parallel group must share peer memory, but only ",
                        group.ranks_per_node(), " at a time do, and tensor_parallel_size is ",
                        shard_.layout.tensor, ": make it a divisor of ", group.ranks_per_node(),
                        ", and raise data_parallel_size");
  info_.ranks_per_node = group.ranks_per_node();
  info_.peer_memory = group.peer_memory();
  info_.transport = group.transport();
  // Without a wire there is nothing to hide, and two micro-batches would only read the weights twice.
  const bool micro_batches = parallel.enable_dbo.value_or(!group.transport().empty()) &&
                             shard_.layout.data > 1 && plan.shape().experts > 0;
  if (micro_batches) info_.dbo_decode_token_threshold = parallel.dbo_decode_token_threshold;
  const int width = settings.speculation.drafts + 1;
  wait_counter_ = device_->allocate(sizeof(int64_t));
  collectives_ = std::make_unique<GroupCollectives>(
      group, plan, *ops_, *stream_,
      GroupCollectives::Options{
          .decode_tokens = limits.max_num_seqs * width,
          .prefill_tokens = limits.max_num_batched_tokens,
          .micro_batch_tokens = micro_batches ? ceil_div(limits.max_num_seqs, 2) * width : 0,
          .timeout = parallel.timeout,
          .wait_counter = static_cast<int64_t*>(wait_counter()),
          .multicast = parallel.multicast});
}

void Rank::agree_on_capacity(const MemoryUse& memory, const comm::AllGather& all_gather) {
  // The number of SMs chooses kernels, and ranks must choose alike.
  const int own_sms = placement_.gpu ? device_->processors() : 0;
  const std::vector<Bytes> all =
      all_gather(pack(capacity_.pages, capacity_.sequence_length, capacity_.snapshots, own_sms, memory));
  std::vector<RankMemory> found(all.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    Capacity theirs;
    int sms = 0;
    unpack(all[rank], theirs.pages, theirs.sequence_length, theirs.snapshots, sms, found[rank].memory);
    found[rank].pages = theirs.pages;
    require<InvalidInput>(sms == own_sms, "rank ", rank, " has ", sms, " SMs and rank ", shard_.rank, " has ",
                          own_sms, ", but all ranks need the same number");
    capacity_.snapshots = std::min(capacity_.snapshots, theirs.snapshots);
    capacity_.pages = std::min(capacity_.pages, theirs.pages);
    capacity_.sequence_length = std::min(capacity_.sequence_length, theirs.sequence_length);
  }
  if (const std::string warning = uneven_memory_warning(found); shard_.rank == 0 && !warning.empty())
    log_warning(warning);
}

void Rank::agree_on_weights(const NodeSettings& nodes, const ModelFiles& files,
                            const comm::AllGather& all_gather) {
  for (const WeightFiles* weights : files.all_weights()) {
    if (!weights->digests) continue;
    all_gather({});  // A node's ranks share its digests, which are whole once all of them have loaded.
    const std::vector<Bytes> all =
        all_gather(shard_.rank % nodes.ranks_each == 0 ? pack(weights->digests->list()) : Bytes());
    std::vector<std::vector<MatrixDigest>> by_node(nodes.count);
    for (size_t node = 0; node < by_node.size(); ++node) unpack(all[node * nodes.ranks_each], by_node[node]);
    weights_checksum_ += weights->digests->combine(by_node);
  }
}

void Rank::await_copies(std::span<const CopyId> copies, int64_t layers) const {
  if (!copies.empty()) copier()->await(copies, layers);
}

std::function<void(int64_t)> Rank::begin_layers(const std::vector<KvChunk>& kv_chunks,
                                                std::span<const CopyId> copies) const {
  std::function<void(int64_t)> send = connector_ ? connector_->begin_step(kv_chunks, *stream_) : nullptr;
  if (copies.empty()) return send;
  await_copies(copies, 1);
  return [this, send = std::move(send), copies](int64_t layer) {
    if (send) send(layer);
    await_copies(copies, layer + 2);
  };
}

void Rank::queue_step(const Batch& batch, const DpMetadata& dp_metadata, const ExpertLoad& load,
                      const Sampler& sampler, const std::function<void(int64_t)>& on_cached) const {
  Arena scratch(scratch_.get(), scratch_bytes_.first);
  Arena second(static_cast<std::byte*>(scratch_.get()) + scratch_bytes_.first, scratch_bytes_.second);
  queue_next_tokens(model_->decoder,
                    {.ops = *ops_,
                     .scratch = &scratch,
                     .second_scratch = &second,
                     .activations = activations_,
                     .batch = batch,
                     .dp_metadata = dp_metadata,
                     .collectives = collectives_.get(),
                     .load = load,
                     .overlaps_shared_expert = overlaps_shared_experts_,
                     .on_cached = on_cached},
                    sampler);
}

std::vector<CachePart> Rank::cache_parts() const { return model_->decoder.cache_parts(); }

void Rank::check_peers() const {
  if (collectives_) collectives_->check();
}

}  // namespace shunter
