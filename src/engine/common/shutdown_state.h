#pragma once

#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "base/deadline.h"

namespace shunter {

/// How often a thread that waits for others looks whether the engine has ended.
inline constexpr Seconds kShutdownCheckInterval{0.05};

/// How an engine's ranks came to stop. The first word counts: later failures are only its consequences.
class ShutdownState {
 public:
  /// `cause` is null after `finish`. A listener must not call the ShutdownState.
  using Listener = std::function<void(const std::exception* cause)>;

  void fail(std::exception_ptr cause);
  void finish() { fail(nullptr); }

  /// Throws if it has ended, and not before the listeners have heard.
  void check() const;
  /// Calls `listener` once, at once if it has ended.
  void listen(Listener listener);

 private:
  void tell(const Listener& listener) const;

  mutable std::mutex mutex_;
  bool ended_ = false;
  std::exception_ptr cause_;
  std::vector<Listener> listeners_;
};

}  // namespace shunter
