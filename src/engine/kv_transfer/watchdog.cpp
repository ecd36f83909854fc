#include "engine/kv_transfer/watchdog.h"

#include <condition_variable>
#include <mutex>

#include "base/check.h"

namespace shunter {
namespace {

constexpr Seconds kTickInterval{0.1};
/// Probes are rare because each wakes the polling thread, which then spins for a while.
constexpr int kTicksPerProbe = 10;

/// Throws if the TransferEngine has failed, since it then cancels every operation, even a wait for zero
/// writes.
void probe(transfer::TransferEngine& engine) {
  transfer::Completion done;
  engine.expect({.count = 0}, done.callback());
  done.wait();
}

}  // namespace

Watchdog::Watchdog(std::string name, transfer::TransferEngine& engine, ShutdownState& shutdown,
                   std::function<void()> tick)
    : name_(std::move(name)),
      engine_(engine),
      shutdown_(shutdown),
      tick_(std::move(tick)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Watchdog::run(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  try {
    for (int64_t ticks = 1;
         !stopped.wait_for(lock, stop, kTickInterval, [&] { return stop.stop_requested(); }); ++ticks) {
      tick_();
      if (ticks % kTicksPerProbe == 0) probe(engine_);
    }
  } catch (const std::exception& error) {
    shutdown_.fail(
        std::make_exception_ptr(Error(text(name_, " can make no more hand-offs: ", error.what()))));
  }
}

}  // namespace shunter
