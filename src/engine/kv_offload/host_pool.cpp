#include "engine/kv_offload/host_pool.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/descriptor.h"
#include "base/integers.h"
#include "base/log.h"
#include "device/cpu/numa.h"
#include "engine/kv_offload/host_budget.h"

namespace shunter {
namespace {

constexpr int64_t kSlabBytes = 64 << 20;
constexpr int64_t kHugePageBytes = 2 << 20;

Memory reserve_addresses(int64_t bytes) {
  const size_t mapped = bytes + kHugePageBytes;
  void* const start =
      mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require_system(start != MAP_FAILED, "cannot map ", bytes, " bytes");
  // Huge pages pin faster. A fork would copy pinned pages at once, and a core dump would hold tenants' text.
  for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK, MADV_DONTDUMP}) madvise(start, mapped, advice);
  void* data = start;
  size_t space = mapped;
  std::align(kHugePageBytes, bytes, data, space);
  return {data, [start, mapped](void* /*data*/) { munmap(start, mapped); }};
}

}  // namespace

HostPool::HostPool(Options options)
    : options_(std::move(options)),
      slab_blocks_(static_cast<int>(ceil_div(kSlabBytes, options_.block_bytes))),
      slab_stride_(round_up(slab_blocks_ * options_.block_bytes, kHugePageBytes)),
      size_{.ready = options_.pin ? 0 : options_.blocks, .most = options_.blocks} {
  const int64_t bytes = ceil_div(options_.blocks, slab_blocks_) * slab_stride_;
  try {
    mapping_ = reserve_addresses(bytes);
    cpu::prefer_nodes(mapping_.get(), bytes, options_.numa_nodes);
  } catch (const Error& error) {
    size_.ready = 0;
    size_ = stop_growing(size_, error);
  }
}

HostPool::~HostPool() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_one();
}

void HostPool::start() {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::jthread(&HostPool::grow, this);
}

void HostPool::use(int32_t block) {
  const std::scoped_lock lock(mutex_);
  if (block < used_) return;
  used_ = block + 1;
  changed_.notify_one();
}

PoolSize HostPool::size() const {
  const std::scoped_lock lock(mutex_);
  return size_;
}

std::byte* HostPool::address(int32_t block) const {
  return static_cast<std::byte*>(mapping_.get()) + block / slab_blocks_ * slab_stride_ +
         block % slab_blocks_ * options_.block_bytes;
}

PoolSize HostPool::stop_growing(PoolSize size, const std::exception& cause) const {
  log_warning("the KV cache's host tier stays at ", gibibytes(size.ready * options_.block_bytes), " of ",
              gibibytes(size.most * options_.block_bytes),
              ", so more prompts will be computed again: ", cause.what());
  return {size.ready, size.ready};
}

void HostPool::grow() {
  std::unique_lock lock(mutex_);
  while (size_.ready < size_.most) {
    changed_.wait(lock, [&] { return stopping_ || size_.ready - used_ < options_.blocks_ahead; });
    if (stopping_) return;
    PoolSize size = size_;
    lock.unlock();
    try {
      const int blocks = std::min(slab_blocks_, size.most - size.ready);
      pinned_slabs_.push_back(options_.pin(address(size.ready), blocks * options_.block_bytes));
      size.ready += blocks;
    } catch (const std::exception& error) {
      size = stop_growing(size, error);
    }
    lock.lock();
    size_ = size;
    lock.unlock();
    options_.on_resize(size);
    lock.lock();
  }
}

}  // namespace shunter
