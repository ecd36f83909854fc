#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/check.h"
#include "shunter/group.h"

namespace shunter::comm {
namespace {

class ThreadAllGather {
 public:
  ThreadAllGather(int ranks, Seconds timeout) : timeout_(timeout), blobs_(ranks) {}

  std::vector<Bytes> gather(int rank, const Bytes& mine) {
    std::unique_lock lock(mutex_);
    require(failure_.empty(), failure_);
    blobs_[rank] = mine;
    const int64_t round = rounds_;
    if (std::ranges::all_of(blobs_, [](const auto& blob) { return blob.has_value(); })) {
      last_.clear();
      for (std::optional<Bytes>& blob : blobs_) last_.push_back(*std::exchange(blob, std::nullopt));
      ++rounds_;
      changed_.notify_all();
    }
    if (!changed_.wait_for(lock, timeout_, [&] { return rounds_ != round || !failure_.empty(); })) {
      failure_ = text("start-up: ", absent(), " did not come within ", timeout_.count(), " s");
      changed_.notify_all();
    }
    require(rounds_ != round, failure_);
    return last_;  // This is still this round's: the next cannot end without this rank.
  }

 private:
  [[nodiscard]] std::string absent() const {
    std::string names;
    for (size_t rank = 0; rank < blobs_.size(); ++rank) {
      if (!blobs_[rank]) names += text(names.empty() ? "" : ", ", "rank ", rank);
    }
    return names;
  }

  Seconds timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::optional<Bytes>> blobs_;
  std::vector<Bytes> last_;
  int64_t rounds_ = 0;
  std::string failure_;
};

}  // namespace

std::vector<AllGather> gather_between_threads(int ranks, Seconds timeout) {
  require<InvalidInput>(ranks >= 1 && ranks <= kMaxRanks, "a group has 1 to ", kMaxRanks, " ranks, but got ",
                        ranks);
  require<InvalidInput>(timeout.count() > 0, "timeout must be positive, but is ", timeout.count(), " s");
  const auto all_gather = std::make_shared<ThreadAllGather>(ranks, std::min(timeout, Seconds(1e9)));
  std::vector<AllGather> gathers;
  gathers.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    gathers.emplace_back([all_gather, rank](const Bytes& mine) { return all_gather->gather(rank, mine); });
  }
  return gathers;
}

}  // namespace shunter::comm
