#pragma once

#include <thread>

#include "engine/common/shutdown_state.h"
#include "shunter/transfer.h"

namespace shunter {

/// A KV connector's timer thread, which calls `tick` ten times a second. If `tick` throws or the
/// TransferEngine fails, it shuts the engine down, which would otherwise keep accepting requests that it
/// cannot transfer.
class Watchdog {
 public:
  /// `name` identifies the rank in the error message.
  Watchdog(std::string name, transfer::TransferEngine& engine, ShutdownState& shutdown,
           std::function<void()> tick);

 private:
  void run(const std::stop_token& stop);

  std::string name_;
  transfer::TransferEngine& engine_;
  ShutdownState& shutdown_;
  std::function<void()> tick_;
  std::jthread thread_;
};

}  // namespace shunter
