#include "engine/nodes/muster.h"

namespace shunter {

Muster::Muster(Nodes& nodes, Ending& ending, Seconds timeout)
    : nodes_(nodes), ending_(ending), timeout_(timeout), brought_(nodes.count() * nodes.ranks_each()) {}

std::vector<Bytes> Muster::gather(int rank, const Bytes& mine) {
  std::unique_lock lock(mutex_);
  const int64_t round = rounds_;
  nodes_.leads() ? bring(rank, mine) : nodes_.send(0, Topic::kBlob, pack(int32_t{rank}, mine));
  // Only node 0 knows who is late, so the others leave it time to say.
  const Deadline deadline(nodes_.leads() ? timeout_ : 2 * timeout_);
  while (!round_ended_.wait_for(lock, kEndingCheckInterval, [&] { return rounds_ != round; })) {
    ending_.check();
    require(!deadline.passed(), "start-up: ", absent(), " did not come within ", deadline.budget().count(),
            " s");
  }
  return last_;  // The next round cannot end without this rank.
}

void Muster::hear(const Message& message) {
  const std::scoped_lock lock(mutex_);
  Reader fields(message.body);
  if (message.topic == Topic::kBlob) {
    int32_t rank = 0;
    Bytes blob;
    fields(rank, blob);
    return bring(rank, std::move(blob));
  }
  fields.each(last_, [&](Bytes& blob) { fields(blob); });
  ++rounds_;
  round_ended_.notify_all();
}

void Muster::bring(int rank, Bytes blob) {
  brought_.at(rank) = std::move(blob);
  if (!std::ranges::all_of(brought_, &std::optional<Bytes>::has_value)) return;
  last_.clear();
  for (std::optional<Bytes>& one : brought_) last_.push_back(*std::exchange(one, std::nullopt));
  Writer fields;
  fields.each(last_, [&](const Bytes& one) { fields(one); });
  const Bytes all = fields.take();
  for (int node = 1; node < nodes_.count(); ++node) nodes_.send(node, Topic::kBlobs, all);
  ++rounds_;
  round_ended_.notify_all();
}

std::string Muster::absent() const {
  if (!nodes_.leads()) return "node 0";
  std::string names;
  for (size_t rank = 0; rank < brought_.size(); ++rank) {
    if (!brought_[rank]) names += text(names.empty() ? "" : ", ", "rank ", rank);
  }
  return names;
}

}  // namespace shunter
