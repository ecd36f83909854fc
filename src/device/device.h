#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/deadline.h"

namespace shunter {

/// Owned memory, aligned to at least 256 bytes.
using Memory = std::unique_ptr<void, std::function<void(void*)>>;

/// A point in a stream's work. It can be recorded again and again.
class Event {
 public:
  virtual ~Event() = default;
  /// Marks the end of what is queued so far on the stream that made this event.
  virtual void record() = 0;
  /// Throws if the device has failed.
  [[nodiscard]] virtual bool done() const = 0;

  /// Throws once `deadline` has passed.
  void wait(const Deadline& deadline) const;
};

/// An ordered queue of work. The CPU's runs each item before the call returns.
class Stream {
 public:
  virtual ~Stream() = default;
  /// Copies in any direction. Memory from `Device::allocate_host` must stay unchanged until the copy has
  /// run. Other host memory may be reused on return, but can make the call block.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void zero(void* to, int64_t bytes) = 0;
  /// Stores `value` in a word of mapped host memory, once all that earlier work wrote can be seen everywhere.
  virtual void signal(uint32_t* word, uint32_t value) = 0;
  virtual std::unique_ptr<Event> create_event() = 0;
  /// Returns a function that queues, as one launch, whatever `work` queues. Capturing runs none of it.
  /// `work` must not allocate or wait, and what it refers to must outlive the result.
  virtual std::function<void()> capture(std::function<void()> work) = 0;

  /// The cudaStream_t, for the libraries that take one. Null on the CPU.
  [[nodiscard]] virtual void* native_handle() const { return nullptr; }

  /// Waits for everything queued so far.
  void synchronize(const Deadline& deadline);
};

enum class DeviceKind : uint8_t { kCpu, kCuda };

struct MemoryUse {
  int64_t free_bytes;
  int64_t total_bytes;
};

/// One rank's processor and memory. Any thread may call it and its streams, one thread at a time.
class Device {
 public:
  virtual ~Device() = default;
  [[nodiscard]] virtual DeviceKind kind() const = 0;
  /// The device's name, such as "NVIDIA H200".
  [[nodiscard]] virtual std::string name() const = 0;
  /// How many threads or SMs the device has. Work is sized from this, because a rank may have only part of a
  /// GPU.
  [[nodiscard]] virtual int processors() const = 0;
  [[nodiscard]] virtual MemoryUse memory() const = 0;
  /// Returns zero-filled memory, or throws with the sizes if it does not fit. The CPU commits pages on first
  /// touch.
  virtual Memory allocate(int64_t bytes) = 0;
  /// Returns zero-filled host memory that a stream can copy without blocking. For a GPU it is pinned.
  virtual Memory allocate_host(int64_t bytes) = 0;
  virtual std::unique_ptr<Stream> create_stream() = 0;
};

/// `threads` of 0 takes one for each core that this process may use.
std::unique_ptr<Device> open_cpu(int threads = 0);

/// Ranks that share a GPU each take one part of its SMs.
struct GpuShare {
  int part = 0;
  int parts = 1;
};

/// Throws the reason that `cuda_obstacle` gives, if there is one.
std::unique_ptr<Device> open_cuda(int index = 0, GpuShare share = {});

/// Returns the UUID of each GPU that this process sees, by index. A GPU's UUID is the same in every process.
std::vector<std::string> visible_gpus();

/// Returns why GPU `index` cannot be used (no CUDA in this build, no driver, an unsupported card), or an
/// empty string if it can.
std::string cuda_obstacle(int index = 0);

}  // namespace shunter
