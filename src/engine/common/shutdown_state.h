#pragma once

#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "base/deadline.h"

namespace shunter {

/// How often a thread that waits for others checks whether the engine has shut down.
inline constexpr Seconds kShutdownCheckInterval{0.05};

/// Records whether an engine has shut down, and why. Only the first cause is kept, because later failures are
/// its consequences.
class ShutdownState {
 public:
  /// `cause` is null after `finish`. A listener must not call the ShutdownState.
  using Listener = std::function<void(const std::exception* cause)>;

  void fail(std::exception_ptr cause);
  void finish() { fail(nullptr); }

  /// Throws if the engine has shut down. By then the listeners have been called.
  void check() const;
  /// Calls `listener` once: at shutdown, or now if that has happened.
  void listen(Listener listener);

 private:
  void notify(const Listener& listener) const;

  mutable std::mutex mutex_;
  bool ended_ = false;
  std::exception_ptr cause_;
  std::vector<Listener> listeners_;
};

}  // namespace shunter
