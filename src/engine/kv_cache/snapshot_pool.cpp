#include "engine/kv_cache/snapshot_pool.h"

#include <algorithm>
#include <utility>

#include "engine/common/capacity.h"

namespace shunter {
namespace {

/// A snapshot is stale once it has gone unused for this many mean pauses, and for `kLeastStaleSteps` more.
constexpr double kStalePauses = 3;
/// A sequence that decodes uses its snapshots at least this often.
constexpr double kLeastStaleSteps = 2 * kPageTokens;

/// The weight of the latest pause in the mean.
constexpr double kPauseWeight = 1.0 / 16;
/// One pause counts as at most this many times the mean, since a user can come back after a day.
constexpr double kMostPauseRatio = 8;

}  // namespace

SnapshotPool::SnapshotPool(int first_row, int rows, const int64_t& step, CacheReport* report)
    : step_(step), report_(report), first_row_(first_row), rows_(rows) {
  std::list<int>& free = rows_of(Tier::kFree);
  for (int row = first_row; row < first_row + rows; ++row) row_at(row).node = free.insert(free.end(), row);
}

int SnapshotPool::find(PrefixId prefix) const {
  const auto found = row_of_prefix_.find(prefix);
  return found == row_of_prefix_.end() ? 0 : found->second;
}

int SnapshotPool::claim(Tier wanted, bool is_for_transfer) {
  if (wanted == Tier::kSpare && has_host_tier()) {
    // A prompt's spares must leave rows for the main snapshots of the step's later prompts.
    if (spares_claimed_.first != step_) spares_claimed_ = {step_, 0};
    if (++spares_claimed_.second > rows_.size() / 4) return 0;
  }
  const int row = choose_victim(wanted, is_for_transfer ? step_ - kStepsInFlight : step_);
  if (row == 0) return 0;
  evict(row);
  move(row, Tier::kFree);  // It goes to the end, where searches seldom meet it.
  row_at(row).busy_step = step_;
  for (const auto& listener : overwrite_listeners_) listener(row);
  return row;
}

int SnapshotPool::choose_victim(Tier wanted, int64_t first_step) {
  if (const int free = oldest_idle(Tier::kFree, first_step)) return free;
  // Conversations that have ended would fill every row in time, so spares take up to a quarter from them.
  const int spare = oldest_idle(Tier::kSpare, first_step);
  if (spare != 0 && rows_of(Tier::kSpare).size() > rows_.size() / 4) return spare;
  const int trial = oldest_idle(Tier::kTrial, first_step);
  const int kept = oldest_idle(Tier::kKept, first_step);
  for (const int row : {trial, kept}) {
    if (row != 0 && is_stale(row)) return row;
  }
  if (spare != 0 || wanted == Tier::kSpare) return spare;
  for (const Tier tier : {Tier::kTrial, Tier::kKept}) {
    if (const int written = has_host_tier() ? oldest_idle(tier, step_ - kStepsInFlight) : 0) return written;
  }
  // Answers and trials get equal shares of the rest.
  const bool has_few_answers = rows_of(Tier::kAnswer).size() < rows_of(Tier::kTrial).size();
  if (wanted == Tier::kAnswer) return has_few_answers ? trial : 0;
  for (const int row : {has_few_answers ? trial : 0, oldest_idle(Tier::kAnswer, first_step), trial}) {
    if (row != 0) return row;
  }
  return kept;
}

int SnapshotPool::oldest_idle(Tier tier, int64_t first_step) {
  for (const int row : rows_of(tier)) {
    if (row_at(row).pins == 0 && row_at(row).busy_step < first_step) return row;
  }
  return 0;
}

bool SnapshotPool::is_stale(int row) const {
  const auto unused = static_cast<double>(step_ - rows_[row - first_row_].used_step);
  return mean_pause_ > 0 && unused > kStalePauses * mean_pause_ + kLeastStaleSteps;
}

void SnapshotPool::list(int row, const CachedPage& last_page, int64_t written_step) {
  row_at(row).snapshot = {.last_page = last_page, .written_step = written_step};
  row_of_prefix_[last_page.prefix] = row;
  if (report_ != nullptr) report_->add(last_page.hash, CacheReport::Kind::kSnapshot);
  set_tier(row, Tier::kSpare);
}

void SnapshotPool::set_tier(int row, Tier tier) {
  std::list<int>& kept = rows_of(Tier::kKept);
  if (tier == Tier::kKept && at(row).tier != Tier::kKept && kept.size() >= rows_.size() * 7 / 8) {
    if (!kept.empty() && (is_stale(kept.front()) || (at(row).is_shared && at(row).was_resumed))) {
      const int oldest = kept.front();
      std::list<int>& trials = rows_of(Tier::kTrial);
      trials.splice(trials.begin(), kept, kept.begin());
      row_at(oldest).snapshot.tier = Tier::kTrial;
    } else {
      tier = Tier::kTrial;
    }
  }
  move(row, tier);
  row_at(row).used_step = step_;
}

void SnapshotPool::touch(int row) { set_tier(row, at(row).tier); }

void SnapshotPool::resume(int row) {
  Snapshot& snapshot = row_at(row).snapshot;
  if (std::exchange(snapshot.was_resumed, true)) snapshot.is_shared = true;
  set_tier(row, snapshot.is_shared ? Tier::kKept : std::max(snapshot.tier, Tier::kTrial));
  pin(row);
}

void SnapshotPool::unpin(int row) {
  --row_at(row).pins;
  row_at(row).busy_step = step_;
}

void SnapshotPool::evict(int row) {
  if (at(row).tier >= Tier::kTrial) {
    for (const SnapshotListener& listener : eviction_listeners_) listener(at(row).last_page, row);
  }
  erase(row);
}

void SnapshotPool::erase(int row) {
  CachedPage& last_page = row_at(row).snapshot.last_page;
  if (last_page.prefix == 0) return;
  row_of_prefix_.erase(last_page.prefix);
  if (report_ != nullptr) report_->remove(last_page.hash, CacheReport::Kind::kSnapshot);
  last_page = {};
  move(row, Tier::kFree);
}

void SnapshotPool::note_return(const CachedPage& last_page) {
  if (std::exchange(returned_[last_page.prefix % returned_.size()], last_page.prefix) == last_page.prefix)
    return;
  const auto pause = static_cast<double>(std::max<int64_t>(step_ - last_page.written_step, 1));
  const double most = kMostPauseRatio * mean_pause_ + kLeastStaleSteps;
  mean_pause_ = mean_pause_ == 0 ? pause : mean_pause_ + kPauseWeight * (std::min(pause, most) - mean_pause_);
}

void SnapshotPool::move(int row, Tier tier) {
  std::list<int>& to = rows_of(tier);
  to.splice(to.end(), rows_of(std::exchange(row_at(row).snapshot.tier, tier)), row_at(row).node);
}

}  // namespace shunter
