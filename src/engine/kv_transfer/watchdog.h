#pragma once

#include <thread>

#include "engine/common/shutdown_state.h"
#include "shunter/transfer.h"

namespace shunter {

/// A courier's thread for what no message prompts. It runs `tick` ten times a second. If that throws or the
/// TransferEngine fails, it ends the engine, which would otherwise go on taking work that it cannot hand off.
class Watchdog {
 public:
  /// `name` is for the error.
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
