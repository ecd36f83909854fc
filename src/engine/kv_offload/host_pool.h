#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "device/device.h"
#include "engine/kv_cache/copy_job.h"

namespace shunter {

/// The blocks of host memory that this process has of one pool. It is thread-safe.
///
/// Pinning takes seconds for each few gigabytes, and holds a lock that launches need. So a thread of its own
/// does it a slab at a time, and the engine uses the blocks that are ready. If the memory runs out, the pool
/// logs that and stays as it is.
class HostPool {
 public:
  struct Options {
    int blocks = 0;
    int64_t block_bytes = 0;
    int blocks_ahead = 0;  // It keeps this many ready beyond those that are in use.
    std::vector<int> numa_nodes;
    /// Readies a slab for copies, or throws why it cannot. Without it, all blocks are ready at once.
    std::function<Memory(std::byte* slab, int64_t bytes)> pin;
    std::function<void(PoolSize size)> on_resize;
  };

  /// It only reserves addresses.
  explicit HostPool(Options options);
  ~HostPool();
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;

  /// Starts to pin. Later calls do nothing.
  void start();
  /// Says that `block` is in use. Blocks are first used in rising order.
  void use(int32_t block);

  [[nodiscard]] PoolSize size() const;
  [[nodiscard]] int64_t block_bytes() const { return options_.block_bytes; }
  [[nodiscard]] std::byte* address(int32_t block) const;
  /// Whether one copy can go on from the block before this one, a block's size apart.
  [[nodiscard]] bool continues_slab(int32_t block) const { return block % slab_blocks_ != 0; }

 private:
  void grow();
  [[nodiscard]] PoolSize stop_growing(PoolSize size, const std::exception& cause) const;

  const Options options_;
  const int slab_blocks_;
  const int64_t slab_stride_;
  Memory mapping_;
  std::vector<Memory> pinned_slabs_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  PoolSize size_;
  int32_t used_ = 0;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace shunter
