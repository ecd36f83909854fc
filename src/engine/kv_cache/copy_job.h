#pragma once

#include <cstdint>
#include <vector>

// What the engine loop and the ranks tell each other about the host tier. None of it holds a pointer.
namespace shunter {

/// Names a CopyJob among those of its pool. 0 is none.
using CopyId = int64_t;

/// A copy between one DP rank's cache and its pool of host memory. Each TP rank copies its own part, beside
/// the steps. Once it is made it always runs to its end, even if its request does not.
struct CopyJob {
  CopyId id = 0;
  bool is_load = false;  // A load fills the device's cache, and a store the host's.
  std::vector<int32_t> pages;
  std::vector<int32_t> page_blocks;   // There is one for each page.
  int32_t state_row = 0;              // A slot for a load, and a snapshot's row for a store.
  std::vector<int32_t> state_blocks;  // It is empty if the job copies no recurrent state.
  std::vector<CopyId> after;          // These use the same device memory, and must end first.
};

struct CopyCommand {
  int32_t dp_rank = 0;
  std::vector<CopyJob> jobs;
  std::vector<CopyId> urgent;  // A request waits for these jobs, which may have come earlier.
};

/// How much of a pool can be used, in blocks.
struct PoolSize {
  int32_t ready = 0;
  int32_t most = 0;  // It falls to `ready` if no more memory can be had.
};

/// A job has ended, or a pool has grown, on every TP rank of a DP rank.
struct CopyProgress {
  int32_t dp_rank = 0;
  CopyId finished = 0;
  PoolSize pool;
};

/// The host tier's geometry. It is made of equal pools, which are made of blocks. A block holds one page for
/// all of a DP rank's TP ranks.
struct HostTierShape {
  int blocks = 0;           // The most that a pool has. With 0 there is no tier.
  int state_blocks = 0;     // A snapshot takes this many.
  int64_t block_bytes = 0;  // It is a sum over the nodes that a DP rank spans.
  int dp_ranks_each = 1;    // This many consecutive DP ranks share a pool.
};

}  // namespace shunter
