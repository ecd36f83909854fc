#include "engine/kv_offload/host_pools.h"

#include <algorithm>
#include <set>

#include "base/integers.h"
#include "base/log.h"
#include "device/cpu/numa.h"
#include "engine/common/serialization.h"
#include "engine/kv_offload/host_budget.h"

namespace shunter {
namespace {

constexpr int64_t kMostBlocks = 1 << 24;
/// A pool of the default size pins only this far ahead of its use, for each DP rank: an eighth of the
/// device's cache, within these bounds. So a server with little traffic takes little memory.
constexpr int64_t kLeastBytesAhead = 64 << 20;
constexpr int64_t kMostBytesAhead = int64_t{4} << 30;

/// What the other ranks learn of one.
struct RankOffer {
  int64_t block_bytes = 0;
  MemoryUse memory{};
  int state_blocks = 0;
  int gpu = 0;
  int numa_node = -1;
  int has_copier = 0;
};

/// How ranks are dealt to nodes and pools. Both take consecutive ranks.
struct PoolGroups {
  int tensor;
  int ranks_each;

  [[nodiscard]] int dp_ranks_each() const { return ranks_each % tensor == 0 ? ranks_each / tensor : 1; }
  /// The ranks that have the same pool and the same node as `rank`.
  [[nodiscard]] Share around(int rank) const {
    const int pool_ranks = dp_ranks_each() * tensor;
    const int first = std::max(rank / pool_ranks * pool_ranks, rank / ranks_each * ranks_each);
    const int end = std::min((rank / pool_ranks + 1) * pool_ranks, (rank / ranks_each + 1) * ranks_each);
    return {first, end - first, pool_ranks};
  }
  /// The bytes that one block of each of their pools takes, for ranks [first, first + count).
  [[nodiscard]] int64_t block_bytes(std::span<const RankOffer> offers, int first, int count) const {
    int64_t bytes = 0;
    for (int rank = first; rank < first + count; ++rank)
      bytes += around(rank).first == rank ? offers[rank].block_bytes : 0;
    return bytes;
  }
};

template <typename Record>
std::vector<Record> gather_records(const comm::AllGather& all_gather, const Record& own) {
  std::vector<Record> records;
  for (const Bytes& bytes : all_gather(pack(own))) unpack(bytes, records.emplace_back());
  return records;
}

/// `node` has the offers of a node's ranks. Only one of them `speaks`.
HostBudget plan_node(const EngineSettings& settings, std::span<const RankOffer> node, bool speaks) {
  std::set<int> gpus;
  for (const RankOffer& offer : node) gpus.insert(offer.gpu);
  std::optional<int64_t> wanted = settings.cache.offloading_bytes;
  if (wanted) *wanted /= settings.nodes.count;
  const MemoryUse memory = node.front().memory;
  const HostBudget budget = plan_host_memory(wanted, memory, share_of_gpus(static_cast<int>(gpus.size())));
  if (speaks && wanted && budget.bytes < *wanted) {
    log_warning("kv_offloading_size asks ", gibibytes(*wanted), " of this node, but with ",
                gibibytes(memory.free_bytes), " free its host tier gets only ", gibibytes(budget.bytes));
  }
  return budget;
}

Memory pin_slab(int gpu, int64_t kept_free_bytes, std::byte* slab, int64_t bytes) {
  constexpr int64_t kSmallestPageBytes = 4096;
  cpu::keep_pages_off_gpus();
  const int64_t free_bytes = memory_for_host_tier().free_bytes;
  require(free_bytes - bytes >= kept_free_bytes, "only ", gibibytes(free_bytes), " of host memory is left");
  // Otherwise the driver would take the page faults, while it holds its lock.
  for (int64_t offset = 0; offset < bytes; offset += kSmallestPageBytes) slab[offset] = std::byte{0};
  return cuda::pin_host_memory(gpu, slab, bytes);
}

}  // namespace

HostPools::Joined HostPools::join(const EngineSettings& settings, const Member& member,
                                  const comm::AllGather& all_gather) {
  if (settings.cache.offloading_bytes == 0) return {};
  const int rank = member.shard.rank;
  const PoolGroups groups{member.shard.layout.tensor, settings.nodes.ranks_each};
  const Share mates = groups.around(rank);
  const HostLayout layout(
      member.parts, rank % groups.tensor,
      {mates.first % groups.tensor, std::min<int64_t>(mates.count, groups.tensor), groups.tensor});
  RankOffer own{layout.block_bytes, memory_for_host_tier(), layout.state_blocks, member.gpu.value_or(0)};
  std::unique_ptr<CacheCopier> copier;
  try {
    // Its two streams for each rank could put ranks that wait for each other into one hardware queue.
    require(settings.cache.offloading_bytes || member.sharers == 1,
            "ranks that share a GPU get one only if kv_offloading_size is given");
    copier = std::make_unique<CacheCopier>(member.device, member.sharers, layout, settings.parallel.timeout,
                                           shutdown_);
    if (member.gpu) own.numa_node = cuda::nearest_numa_node(*member.gpu);
    own.has_copier = 1;
  } catch (const Error& error) {
    if (rank == 0 || member.sharers == 1 || settings.cache.offloading_bytes)
      log_warning("the KV cache has no host tier, so evicted prompts will be computed again: ", error.what());
  }
  const std::vector<RankOffer> offers = gather_records(all_gather, own);
  if (!std::ranges::all_of(offers, &RankOffer::has_copier)) return {};

  const int node_start = settings.nodes.rank * groups.ranks_each;
  const HostBudget budget =
      plan_node(settings, std::span(offers).subspan(node_start, groups.ranks_each), rank == node_start);
  const int64_t own_blocks = budget.bytes / groups.block_bytes(offers, node_start, groups.ranks_each);
  const HostTierShape shape{
      .blocks =
          static_cast<int>(std::min(std::ranges::min(gather_records(all_gather, own_blocks)), kMostBlocks)),
      .state_blocks = std::ranges::max(offers, {}, &RankOffer::state_blocks).state_blocks,
      .block_bytes = groups.block_bytes(offers, 0, static_cast<int>(mates.total)),
      .dp_ranks_each = groups.dp_ranks_each()};
  if (shape.blocks <= shape.state_blocks) {
    if (rank == 0) {
      log_warning("the KV cache has no host tier, since its memory would not hold one page",
                  shape.state_blocks > 0 ? " and one snapshot" : "", " of ",
                  (1 + shape.state_blocks) * shape.block_bytes, " bytes");
    }
    return {};
  }
  if (rank != mates.first) return {shape, std::move(copier)};

  HostPool::Options options{
      .blocks = shape.blocks, .block_bytes = layout.block_bytes, .blocks_ahead = shape.blocks};
  if (!settings.cache.offloading_bytes) {
    const int64_t ahead =
        std::clamp(member.pages * layout.block_bytes / 8, kLeastBytesAhead, kMostBytesAhead);
    options.blocks_ahead =
        static_cast<int>(ceil_div(ahead, layout.block_bytes) + shape.state_blocks) * shape.dp_ranks_each;
  }
  for (const RankOffer& offer : std::span(offers).subspan(mates.first, mates.count))
    options.numa_nodes.push_back(offer.numa_node);
  if (member.gpu) options.pin = std::bind_front(pin_slab, *member.gpu, budget.kept_free_bytes);
  options.on_resize = [this, mates](PoolSize size) {
    for (int64_t mate = mates.first; mate < mates.first + mates.count; ++mate) listener_({mate, 0, size});
  };
  const auto pool = std::make_shared<HostPool>(std::move(options));
  const std::scoped_lock lock(mutex_);
  for (int mate = rank; mate < rank + mates.count; ++mate) pool_of_rank_[mate] = pool;
  return {shape, std::move(copier)};
}

void HostPools::start(int rank, CacheCopier& copier) {
  const std::scoped_lock lock(mutex_);
  HostPool& pool = *pool_of_rank_.at(rank);
  const auto report = [this, rank, &pool](CopyId finished) { listener_({rank, finished, pool.size()}); };
  copier.start(pool, report);
  report(0);
  pool.start();
}

}  // namespace shunter
