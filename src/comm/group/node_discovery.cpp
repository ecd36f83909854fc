#include "comm/group/node_discovery.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "transfer/common/encoding.h"

namespace shunter::comm {
namespace {

struct Identity {
  int32_t rank;
  int32_t ranks_per_node;
  uint64_t host;
  uint64_t process;
  uint64_t on_gpu;
};

/// Identifies one kernel and one network namespace, which is how far an abstract socket reaches.
std::string this_host() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot + std::filesystem::read_symlink("/proc/self/ns/net").string();
}

Identity identity_of(const GroupOptions& options) {
  static const uint64_t salt = transfer::random_word();  // Process ids repeat across containers.
  return {.rank = options.rank,
          .ranks_per_node = options.ranks_per_node,
          .host = std::hash<std::string>()(options.host.empty() ? this_host() : options.host),
          .process = salt + getpid(),
          .on_gpu = options.gpu.has_value()};
}

/// Returns the largest node size that divides `ranks` and in which every two ranks satisfy `joined`.
int largest_nodes(int ranks, const std::function<bool(int, int)>& joined) {
  for (int size = ranks; size > 1; --size) {
    bool works = ranks % size == 0;
    for (int rank = 0; works && rank < ranks; ++rank) {
      for (int local_rank = 0; works && local_rank < size; ++local_rank)
        works = joined(rank, rank - rank % size + local_rank);
    }
    if (works) return size;
  }
  return 1;
}

/// Every rank maps a word of every other's by its fabric handle. Row r says whose word rank r read correctly.
std::vector<Bytes> try_fabric(const GroupState& group, std::string& obstacle) {
  const GroupOptions& options = group.options;
  SharedAllocator& memory = group.backend->device_memory();
  Shareable probe;
  const std::vector<Bytes> handles = group.gather([&] {
    try {
      probe = memory.allocate(sizeof(int32_t), Reach::kFabric);
      const int32_t word = ~options.rank;
      group.backend->write(probe.memory.get(), &word, sizeof(word));
      return to_bytes(probe.fabric);
    } catch (const Error& error) {
      obstacle = error.what();
      return Bytes();
    }
  });
  return group.gather([&] {
    Bytes reached(options.ranks);
    for (int rank = 0; probe.memory && rank < options.ranks; ++rank) {
      try {
        require(!handles[rank].empty(), "rank ", rank, " has none");
        const auto mapped = rank == options.rank
                                ? probe.memory
                                : memory.map_fabric(from_bytes<FabricHandle>(handles[rank]), 4);
        int32_t word = 0;
        group.backend->read(&word, mapped.get(), sizeof(word));
        require(word == ~rank, "the memory of rank ", rank, " reads wrongly");
        reached[rank] = std::byte{1};
      } catch (const Error& error) {
        obstacle = error.what();
      }
    }
    return reached;
  });
}

}  // namespace

Nodes find_nodes(const GroupState& group) {
  const GroupOptions& options = group.options;
  std::vector<Identity> all;
  for (const Bytes& blob : group.gather([&] { return to_bytes(identity_of(options)); })) {
    const int rank = static_cast<int>(all.size());
    const Identity& other = all.emplace_back(from_bytes<Identity>(blob));
    require<InvalidInput>(other.rank == rank, "rank ", rank, " of the all-gather calls itself rank ",
                          other.rank);
    require<InvalidInput>(other.ranks_per_node == all[0].ranks_per_node, "ranks_per_node is ",
                          all[0].ranks_per_node, " on rank 0, but ", other.ranks_per_node, " on rank ", rank);
  }
  const int asked = options.ranks_per_node;
  require<InvalidInput>(asked == 0 || (asked > 0 && options.ranks % asked == 0), "nodes of ", asked,
                        " ranks do not divide ", options.ranks, " ranks");

  const auto same_host = [&](int a, int b) {
    return all[a].host == all[b].host && all[a].on_gpu == all[b].on_gpu;
  };
  const auto stranded = [&](int size) {
    for (int rank = 0; rank < options.ranks; ++rank) {
      if (!same_host(rank, rank - rank % size)) return rank;
    }
    return -1;
  };
  Nodes nodes{.size = asked > 0 ? asked : largest_nodes(options.ranks, same_host),
              .several_hosts =
                  std::ranges::any_of(all, [&](const Identity& one) { return one.host != all[0].host; })};

  if (asked > 0 ? stranded(asked) >= 0 : nodes.several_hosts) {
    std::string obstacle;
    const std::vector<Bytes> reached = try_fabric(group, obstacle);
    const auto on_fabric = [&](int a, int b) { return reached[a].at(b) != std::byte{0}; };
    const int rack = largest_nodes(options.ranks, on_fabric);
    if (asked > 0) {
      const int rank = stranded(asked);
      require<InvalidInput>(rack % asked == 0, "ranks ", rank - rank % asked, " and ", rank,
                            " are in one node of ", asked,
                            ", but can share neither a host's memory nor fabric handles",
                            obstacle.empty() ? "" : " (" + obstacle + ")");
    }
    if (asked > 0 || rack > nodes.size)
      return {asked > 0 ? asked : rack, Reach::kFabric, nodes.several_hosts};
    if (options.gpu && options.rank == 0) {
      std::fprintf(stderr, "shunter: a node is %d ranks of one host, for want of fabric handles (%s)\n",
                   nodes.size, obstacle.c_str());
    }
  }
  const auto local_ranks = std::span(all).subspan(options.rank - options.rank % nodes.size, nodes.size);
  const bool one_process = std::ranges::all_of(
      local_ranks, [&](const Identity& one) { return one.process == local_ranks[0].process; });
  nodes.reach = one_process ? Reach::kProcess : Reach::kHost;
  return nodes;
}

}  // namespace shunter::comm
