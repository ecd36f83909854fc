#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <thread>

#include "base/check.h"
#include "base/integers.h"
#include "bench/transfer/write_load.h"
#include "shunter/transfer.h"

namespace shunter::bench {
namespace {

using transfer::Completion;
using transfer::Seconds;
using transfer::TransferEngine;

constexpr uint32_t kImmediate = 1;
// A batch is large enough that waking the caller is not most of its time.
constexpr int64_t kScattersInFlight = 16;
constexpr int kTurns = 41;
constexpr Seconds kTurnTime{0.015};
constexpr int64_t kMostBytes = int64_t{1} << 30;

std::vector<std::byte> random_bytes(int64_t count) {
  std::vector<std::byte> bytes(count);
  std::minstd_rand random;
  // No byte is 0, which is what a target holds at first.
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() % 255 + 1);
  return bytes;
}

Seconds time_of(const TimedLoop& loop, int64_t operations) {
  const auto start = std::chrono::steady_clock::now();
  loop(operations);
  return std::chrono::steady_clock::now() - start;
}

/// Returns each loop's median seconds for an operation. The loops take turns of at least `least` operations.
std::vector<double> time_in_turns(const std::vector<TimedLoop>& loops, int64_t least) {
  int64_t operations = least;
  while (std::min(time_of(loops[0], operations), time_of(loops[0], operations)) < kTurnTime) operations *= 2;
  std::vector<std::vector<double>> times(loops.size());
  for (int turn = 0; turn < kTurns; ++turn) {
    for (size_t i = 0; i < loops.size(); ++i) {
      // This lets the last loop's polling threads go to sleep.
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      // An untimed operation wakes this loop's threads, which can take 2 ms: a tenth of a turn.
      loops[i](1);
      times[i].push_back(time_of(loops[i], operations).count() / operations);
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& turns : times) {
    std::sort(turns.begin(), turns.end());
    medians.push_back(turns[kTurns / 2]);
  }
  return medians;
}

/// Keeps the queue full by posting each operation from the callback of an earlier one.
class EngineLoop {
 public:
  explicit EngineLoop(WriteLoad& load)
      : load_(load),
        sender_({.provider = load.shape.provider, .max_pieces_per_peer = load.shape.depth}),
        receiver_({.provider = load.shape.provider}),
        from_(sender_.register_memory(load.source.data(), std::ssize(load.source))),
        target_(receiver_.register_memory(load.target.data(), std::ssize(load.target))),
        to_(sender_.import_region(target_.descriptor())) {}

  void run(int64_t operations) {
    // One paged write more than fills the queue, so that it stays full while another ends.
    const int in_flight =
        load_.shape.pages == 0 ? load_.shape.depth : ceil_div(load_.shape.depth, load_.shape.pages) + 1;
    const int64_t chains = std::min<int64_t>(in_flight, operations);
    operations_ = operations;
    next_ = 0;
    for (int64_t chain = 0; chain < chains; ++chain) post_next({});
    done_.wait(chains);
    receiver_.expect({.immediate = kImmediate, .count = operations}, done_.callback());
    done_.wait();
  }

 private:
  void post_next(const transfer::Status& last) {
    const int64_t operation = next_++;
    if (!last.ok() || operation >= operations_) return done_.callback()(last);
    const auto then = [this](const transfer::Status& status) { post_next(status); };
    const int64_t bytes = load_.shape.bytes;
    const int64_t slot = operation * load_.slots_in_operation % std::ssize(load_.slots);
    if (load_.shape.pages == 0) {
      sender_.write({from_, slot * bytes, to_, load_.places[slot] * bytes, bytes, kImmediate}, then);
    } else {
      const auto pages = [&](std::span<const int32_t> all) {
        return transfer::Pages{all.subspan(slot, load_.shape.pages), bytes};
      };
      sender_.write_pages({from_, pages(load_.slots), to_, pages(load_.places), bytes, kImmediate}, then);
    }
  }

  WriteLoad& load_;
  Completion done_;
  int64_t operations_ = 0;
  std::atomic<int64_t> next_ = 0;
  TransferEngine sender_;
  TransferEngine receiver_;
  transfer::Region from_;
  transfer::Region target_;
  transfer::RemoteRegion to_;
};

}  // namespace

WriteLoad::WriteLoad(const WriteCase& shape) : shape(shape), slots_in_operation(std::max(shape.pages, 1)) {
  require<InvalidInput>(shape.bytes > 0 && shape.pages >= 0 && shape.depth > 0 && shape.depth <= 512,
                        "a case needs a size above 0 and a depth of 1 to 512, not ", shape.bytes, " and ",
                        shape.depth);
  const int64_t count = round_up(int64_t{shape.depth}, slots_in_operation);
  require<InvalidInput>(shape.bytes <= kMostBytes / count, count, " slots of ", shape.bytes,
                        " bytes are over the limit of 1 GiB");
  slots.resize(count);
  std::iota(slots.begin(), slots.end(), 0);
  places = slots;
  std::shuffle(places.begin(), places.end(), std::minstd_rand());
  source = random_bytes(count * shape.bytes);
  target.resize(source.size());
}

TransferTimes measure_writes(const WriteCase& shape) {
  WriteLoad load(shape);
  EngineLoop engine(load);
  std::vector<TimedLoop> loops{[&](int64_t operations) { engine.run(operations); }};
  const bool has_peer = shape.provider == "tcp" || shape.provider == "shm";
  if (has_peer) {
    for (const bool delivery : {true, false}) loops.push_back(bare_libfabric_loop(load, delivery));
  }
  const int64_t lap = std::ssize(load.slots) / load.slots_in_operation;
  for (const TimedLoop& loop : loops) {
    std::fill(load.target.begin(), load.target.end(), std::byte{0});
    loop(lap);
    for (const int32_t slot : load.slots) {
      require(std::memcmp(&load.source[slot * shape.bytes], &load.target[load.places[slot] * shape.bytes],
                          shape.bytes) == 0,
              &loop == loops.data() ? "the engine" : "the bare loop", " delivered wrong bytes for slot ",
              slot);
    }
  }
  const std::vector<double> times = time_in_turns(loops, 2 * lap);
  if (!has_peer) return {.engine = times[0]};
  return {.engine = times[0], .peer = times[1], .peer_without_delivery = times[2]};
}

TransferTimes measure_scatter(const std::string& provider, int peers, int64_t bytes) {
  require<InvalidInput>(peers > 0 && peers <= 256 && bytes > 0 && bytes <= kMostBytes / peers,
                        "a scatter needs 1 to 256 peers and at most 1 GiB in all, not ", peers, " of ", bytes,
                        " bytes");
  std::vector<std::byte> source = random_bytes(peers * bytes);
  std::vector<std::byte> target(source.size());
  Completion done;
  std::deque<TransferEngine> receivers;
  TransferEngine sender({.provider = provider});
  const transfer::Region from = sender.register_memory(source.data(), std::ssize(source));
  std::vector<transfer::Region> regions;
  std::vector<transfer::RemoteRegion> members;
  std::vector<transfer::Slice> slices;
  for (int peer = 0; peer < peers; ++peer) {
    TransferEngine& receiver = receivers.emplace_back(transfer::Options{.provider = provider});
    regions.push_back(receiver.register_memory(&target[peer * bytes], bytes));
    members.push_back(sender.import_region(regions.back().descriptor()));
    slices.push_back({.member = peer, .from_offset = peer * bytes, .bytes = bytes});
  }
  const transfer::PeerGroup group = sender.make_group(members);

  // The writes have no immediates. Those would wake the receivers, which stand for other machines, and the
  // time would be that of all their threads taking turns on this one's cores.
  const auto in_batches = [&](int posts, const std::function<void()>& post) -> TimedLoop {
    return [&done, posts, post](int64_t operations) {
      for (int64_t left = operations; left > 0; left -= kScattersInFlight) {
        const int64_t batch = std::min(left, kScattersInFlight);
        for (int64_t i = 0; i < batch; ++i) post();
        done.wait(batch * posts);
      }
    };
  };
  const TimedLoop scatters = in_batches(1, [&] { sender.scatter({from, group, slices}, done.callback()); });
  const TimedLoop writes = in_batches(peers, [&] {
    for (int peer = 0; peer < peers; ++peer)
      sender.write({from, peer * bytes, members[peer], 0, bytes}, done.callback());
  });
  for (const TimedLoop& loop : {scatters, writes}) {
    std::fill(target.begin(), target.end(), std::byte{0});
    loop(1);
    require(target == source, "the engine delivered wrong bytes");
  }
  const std::vector<double> times = time_in_turns({scatters, writes}, 1);
  return {.engine = times[0], .peer = times[1]};
}

}  // namespace shunter::bench
