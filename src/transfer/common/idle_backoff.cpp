#include "transfer/common/idle_backoff.h"

#include <algorithm>
#include <ctime>
#include <thread>

namespace shunter::transfer {

using std::chrono::microseconds;

Pacer::Pacer(const Options& options) : spin_(ticks(options.spin)), max_sleep_(ticks(options.max_sleep)) {
  sem_init(&alarm_, 0, 0);
}

Pacer::~Pacer() { sem_destroy(&alarm_); }

void Pacer::rest(bool worked, Clock::time_point start) {
  if (worked) {
    awake_until_ = start + spin_;
    return;
  }
  const Clock::time_point now = Clock::now();
  // tcp and shm copy incoming writes inside the poll and report nothing, so a slow poll is a sign of traffic.
  if (now - start > microseconds(30))
    awake_until_ = std::max(awake_until_, now + std::min(spin_, now - start));
  if (now < awake_until_) {
    std::this_thread::yield();
  } else {
    sleep(std::min<Clock::duration>((now - awake_until_) / 8 + microseconds(10), max_sleep_));
  }
}

void Pacer::sleep(Clock::duration time) {
  if (state_.exchange(State::kAsleep) != State::kWoken) {
    timespec until{};
    clock_gettime(CLOCK_MONOTONIC, &until);
    const int64_t nanoseconds = until.tv_nsec + std::chrono::nanoseconds(time).count();
    until.tv_sec += nanoseconds / 1'000'000'000;
    until.tv_nsec = nanoseconds % 1'000'000'000;
    sem_clockwait(&alarm_, CLOCK_MONOTONIC, &until);
  }
  state_.store(State::kAwake);
}

void Pacer::wake() {
  if (state_.load() != State::kWoken && state_.exchange(State::kWoken) == State::kAsleep) sem_post(&alarm_);
}

}  // namespace shunter::transfer
