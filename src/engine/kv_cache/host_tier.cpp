#include "engine/kv_cache/host_tier.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace shunter {
namespace {

/// A step that must wait for one page's store waits for its whole job, so a job takes only about a
/// millisecond.
constexpr int64_t kStoreJobBytes = 48 << 20;

CacheReport::Kind kind_of(const HostEntry& entry) {
  return entry.is_state ? CacheReport::Kind::kSnapshot : CacheReport::Kind::kPage;
}

}  // namespace

HostTier::HostTier(const HostTierShape& shape, bool matches_next_token, std::shared_ptr<CacheReport> report)
    : shape_(shape), tree_(matches_next_token), report_(std::move(report)), size_{0, shape.blocks} {}

void HostTier::resize(PoolSize size) {
  size_ = {std::max(size_.ready, size.ready), std::min(size_.most, size.most)};
}

CopyId HostTier::store(PrefixNode& node, const Store& store) {
  const int blocks = store.is_state ? shape_.state_blocks : 1;
  if (!make_room(blocks, store.room)) return 0;
  HostEntry& entry = busy_.emplace_back(HostEntry{&node, store.is_state, store.is_spare});
  entry.place = std::prev(busy_.end());
  while (std::ssize(entry.blocks) < blocks) {
    entry.blocks.push_back(free_blocks_.empty() ? next_block_++ : free_blocks_.back());
    if (!free_blocks_.empty()) free_blocks_.pop_back();
  }
  std::ranges::sort(entry.blocks);  // Neighbours are copied together.
  (store.is_state ? node.state : node.page) = &entry;
  PrefixTree::hold(node);
  if (report_ && !node.is_private) report_->add(node.hash, kind_of(entry));

  CopyJob& job = store_job(store);
  if (store.is_state) {
    job.state_row = store.source;
    job.state_blocks = entry.blocks;
  } else {
    job.pages.push_back(store.source);
    job.page_blocks.push_back(entry.blocks.front());
  }
  if (store.after != job.id && is_open(store.after)) job.after.push_back(store.after);
  jobs_.at(job.id).entries.push_back(&entry);
  entry.copies = 1;
  return entry.store = job.id;
}

CopyJob& HostTier::store_job(const Store& store) {
  std::vector<CopyJob>& jobs = commands_[store.dp_rank].jobs;
  if (!store.is_state && !jobs.empty() && !jobs.back().is_load && jobs.back().state_blocks.empty() &&
      (std::ssize(jobs.back().pages) + 1) * shape_.block_bytes <= kStoreJobBytes)
    return jobs.back();
  jobs_[++last_job_].dp_rank = store.dp_rank;
  return jobs.emplace_back(CopyJob{.id = last_job_});
}

bool HostTier::make_room(int blocks, Room room) {
  while (blank_blocks() < blocks) {
    if (room != Room::kBlank && !spare_.empty()) {
      drop(spare_.front());
      continue;
    }
    if (room != Room::kAny || kept_.empty()) return false;
    if (totals_.evicted_bytes == 0) {
      write_log({LogLevel::kInfo,
                 "the KV cache's host tier is full, and gives up the prefixes that were used least recently: "
                 "raise kv_offloading_size if they come back"});
    }
    totals_.evicted_bytes += bytes_of(kept_.front());
    drop(kept_.front());
  }
  return true;
}

void HostTier::pin(std::span<HostEntry* const> entries) {
  for (HostEntry* entry : entries) {
    busy_.splice(busy_.end(), list_of(*entry), entry->place);
    ++entry->copies;
  }
}

CopyId HostTier::load(int dp_rank, CopyJob job, std::vector<HostEntry*> pinned) {
  job.id = ++last_job_;
  job.is_load = true;
  commands_[dp_rank].jobs.push_back(std::move(job));
  jobs_[last_job_] = {.dp_rank = dp_rank, .is_load = true, .entries = std::move(pinned)};
  return last_job_;
}

void HostTier::hurry(CopyId id) {
  OpenJob& job = jobs_.at(id);
  if (!std::exchange(job.is_urgent, true)) commands_[job.dp_rank].urgent.push_back(id);
}

void HostTier::finish(CopyId id) {
  const OpenJob job = std::move(jobs_.at(id));
  jobs_.erase(id);
  for (HostEntry* entry : job.entries) {
    (job.is_load ? totals_.loaded_bytes : totals_.stored_bytes) += bytes_of(*entry);
    entry->store = 0;
    if (--entry->copies > 0) continue;
    list_of(*entry).splice(list_of(*entry).end(), busy_, entry->place);
    if (entry->node == nullptr) erase(*entry);
  }
}

void HostTier::take_commands(std::vector<CopyCommand>& commands) {
  for (auto& [dp_rank, command] : commands_) commands.emplace_back(std::move(command)).dp_rank = dp_rank;
  commands_.clear();
}

void HostTier::touch(HostEntry& entry, bool is_spare) {
  std::list<HostEntry>& from = list_of(entry);
  entry.is_spare = is_spare;
  list_of(entry).splice(list_of(entry).end(), from, entry.place);
}

void HostTier::drop(PrefixNode& node) {
  for (HostEntry* entry : {node.page, node.state}) {
    if (entry != nullptr) drop(*entry);
  }
}

void HostTier::clear() {
  for (std::list<HostEntry>* entries : {&spare_, &kept_}) {
    while (!entries->empty()) drop(entries->front());
  }
  for (HostEntry& entry : busy_) {
    if (entry.node != nullptr) drop(entry);
  }
}

void HostTier::add_stats(OffloadStats& sum) const {
  sum.used_bytes += (size_.ready - blank_blocks()) * shape_.block_bytes;
  sum.pinned_bytes += size_.ready * shape_.block_bytes;
  sum.queried_tokens += totals_.queried_tokens;
  sum.restored_tokens += totals_.restored_tokens;
  sum.stored_bytes += totals_.stored_bytes;
  sum.loaded_bytes += totals_.loaded_bytes;
  sum.evicted_bytes += totals_.evicted_bytes;
  sum.allocation_failures += totals_.allocation_failures;
}

std::list<HostEntry>& HostTier::list_of(const HostEntry& entry) {
  return entry.copies > 0 ? busy_ : entry.is_spare ? spare_ : kept_;
}

void HostTier::drop(HostEntry& entry) {
  PrefixNode& node = *std::exchange(entry.node, nullptr);
  (entry.is_state ? node.state : node.page) = nullptr;
  if (report_ && !node.is_private) report_->remove(node.hash, kind_of(entry));
  tree_.release(node);
  if (entry.copies == 0) erase(entry);
}

void HostTier::erase(HostEntry& entry) {
  free_blocks_.insert(free_blocks_.end(), entry.blocks.begin(), entry.blocks.end());
  list_of(entry).erase(entry.place);
}

}  // namespace shunter
