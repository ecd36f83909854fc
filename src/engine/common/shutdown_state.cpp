#include "engine/common/shutdown_state.h"

#include <utility>

#include "base/check.h"

namespace shunter {

void ShutdownState::fail(std::exception_ptr cause) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(ended_, true)) return;
  cause_ = std::move(cause);
  for (const Listener& listener : listeners_) notify(listener);
}

void ShutdownState::check() const {
  const std::scoped_lock lock(mutex_);
  if (cause_) std::rethrow_exception(cause_);
  require(!ended_, "the engine was shut down");
}

void ShutdownState::listen(Listener listener) {
  const std::scoped_lock lock(mutex_);
  if (ended_) notify(listener);
  listeners_.push_back(std::move(listener));
}

void ShutdownState::notify(const Listener& listener) const {
  if (!cause_) return listener(nullptr);
  try {
    std::rethrow_exception(cause_);
  } catch (const std::exception& cause) {
    listener(&cause);
  }
}

}  // namespace shunter
