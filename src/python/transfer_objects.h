#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>
#include <map>
#include <thread>

#include "base/check.h"
#include "base/deadline.h"
#include "python/without_gil.h"
#include "shunter/transfer.h"

// What Python holds in place of callbacks and raw pointers. The polling thread never runs Python code, so a
// busy interpreter cannot stall it.
namespace shunter::transfer::python {

namespace nb = nanobind;

/// Calls `attempt(slice)` without the GIL until its result is true or `timeout` passes. Heeds Ctrl-C.
template <typename Attempt>
auto wait_in_slices(double timeout, const Attempt& attempt) {
  require<InvalidInput>(timeout >= 0, "a timeout cannot be ", timeout, " s");
  const Deadline deadline{Seconds(timeout)};
  while (true) {
    auto result = [&] {
      const WithoutGil no_gil;
      return attempt(Seconds(std::min(timeout, 0.02)));
    }();
    if (result || timeout == 0 || deadline.passed()) return result;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

/// The latest value that the polling thread has handed over. Copies share it.
template <typename Value>
class Latest {
 public:
  void set(const Value& value) const {
    const std::lock_guard lock(state_->mutex);
    state_->value = value;
    state_->changed.notify_all();
  }

  /// Returns nothing if no value has come after `timeout` seconds.
  [[nodiscard]] std::optional<Value> wait(double timeout, bool use_up = false) const {
    return wait_in_slices(timeout, [&](Seconds slice) {
      std::unique_lock lock(state_->mutex);
      state_->changed.wait_for(lock, slice, [&] { return state_->value.has_value(); });
      return use_up ? std::exchange(state_->value, std::nullopt) : state_->value;
    });
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::optional<Value> value;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

using Operation = Latest<Status>;
using Watcher = Latest<uint32_t>;

/// An engine that keeps its registered buffers alive, and that can be closed while other threads use it.
class Engine {
 public:
  explicit Engine(const Options& options) : has_gpu_(options.gpu.has_value()) {
    const WithoutGil no_gil;
    engine_ = std::make_shared<TransferEngine>(options);
  }
  ~Engine() { close(); }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Returns `action(engine)`, run without the GIL: some calls wait for the polling thread.
  template <typename Action>
  auto call(const Action& action) {
    const WithoutGil no_gil;
    return action(*borrow());
  }

  /// Runs `start(engine, callback)`, and returns the Operation that the callback completes.
  template <typename Start>
  Operation post(const Start& start) {
    Operation operation;
    call([&](TransferEngine& engine) {
      start(engine, [operation](const Status& status) { operation.set(status); });
    });
    return operation;
  }

  std::optional<Message> receive(double timeout) {
    return wait_in_slices(timeout, [&](Seconds slice) { return borrow()->receive(slice); });
  }

  Region register_buffer(nb::handle object) {
    nb::ndarray<> buffer;  // A converted array would be a copy, and the copy would be registered.
    require<InvalidInput>(nb::try_cast(object, buffer, /*convert=*/false),
                          "expected a writable array or tensor, but this ", nb::inst_name(object).c_str(),
                          " is not one");
    const bool on_gpu = buffer.device_type() == nb::device::cuda::value;
    require<InvalidInput>(on_gpu || buffer.device_type() == nb::device::cpu::value ||
                              buffer.device_type() == nb::device::cuda_host::value,
                          "only host and CUDA memory can be registered, not DLPack's device type ",
                          buffer.device_type());
    require<InvalidInput>(has_gpu_ || !on_gpu,
                          "the tensor is on a GPU; open the engine with gpu=", buffer.device_id());
    require_contiguous(buffer);
    Region region = call([&](TransferEngine& engine) {
      return engine.register_memory(buffer.data(), static_cast<int64_t>(buffer.nbytes()));
    });
    buffers_.emplace(region.state, std::move(buffer));
    return region;
  }

  bool deregister(const Region& region, std::optional<Seconds> timeout) {
    // A buffer that a NIC may still touch is kept until the engine closes.
    if (!call([&](TransferEngine& engine) { return engine.deregister(region, timeout); })) return false;
    const auto released = buffers_.extract(region.state);  // Freeing it can run Python code.
    return true;
  }

  void close() {
    {
      const WithoutGil no_gil;
      const std::lock_guard one_closer(closing_);
      std::unique_lock lock(mutex_);
      const std::shared_ptr<TransferEngine> engine = std::move(engine_);
      lock.unlock();
      while (engine.use_count() > 1) std::this_thread::yield();  // Every borrower's call has a deadline.
    }
    std::exchange(buffers_, {});
  }

 private:
  std::shared_ptr<TransferEngine> borrow() {
    const std::lock_guard lock(mutex_);
    require(engine_ != nullptr, "the transfer engine is closed");
    return engine_;
  }

  static void require_contiguous(const nb::ndarray<>& buffer) {
    int64_t dense = 1;
    for (size_t axis = buffer.ndim(); axis-- > 0 && buffer.size() > 0;
         dense *= static_cast<int64_t>(buffer.shape(axis))) {
      require<InvalidInput>(buffer.shape(axis) == 1 || buffer.stride(axis) == dense,
                            "the buffer must be contiguous, but axis ", axis, " has stride ",
                            buffer.stride(axis), " and not ", dense);
    }
  }

  bool has_gpu_;
  std::map<std::shared_ptr<RegionState>, nb::ndarray<>> buffers_;  // The GIL guards this map.
  std::mutex closing_;
  std::mutex mutex_;
  std::shared_ptr<TransferEngine> engine_;
};

}  // namespace shunter::transfer::python
