// Tests hand-offs through peer memory: the guarded write on each device, and the connectors on the CPU.
// There, host memory with made-up handles stands in for an NVLink fabric.

#include <gmock/gmock.h>

#include <cstring>
#include <numeric>
#include <random>

#include "engine/kv_transfer/kv_receiver.h"
#include "engine/kv_transfer/kv_sender.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

using testing::HasSubstr;
using transfer::Bytes;

constexpr Seconds kPeerTimeout{30};

class PageWriteTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (on_gpu() && !cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
    device = on_gpu() ? open_cuda() : open_cpu(1);
  }

  static bool on_gpu() { return GetParam() == "cuda"; }
  std::unique_ptr<PeerMemory> open() {
    return on_gpu() ? cuda::gpu_peer_memory(*device, 0) : host_peer_memory();
  }

  std::unique_ptr<Device> device;
};

TEST_P(PageWriteTest, PagesOfAnySizeLandUntilTheirTicketIsRevoked) {
  constexpr int64_t kBytes = 4 << 20;
  SharedCache cache(open(), {kBytes, 2}, kPeerTimeout);
  PeerWriter writer(open(), kPeerTimeout);
  std::mt19937 random(0);
  std::vector<uint32_t> words(kBytes / 4);
  std::ranges::generate(words, std::ref(random));
  const auto source = std::as_bytes(std::span(words));
  const Memory from = device->allocate(kBytes);
  Stream& stream = writer.stream();
  stream.copy(from.get(), source.data(), kBytes);

  Bytes expected(kBytes);
  uint64_t ticket = 0;
  for (const auto [pages, page_bytes] : {std::array{1, 1}, {3, 4099}, {600, 48}, {37, 16400}, {1, 1 << 20}}) {
    for (const bool is_revoked : {false, true}) {
      const int64_t stride = page_bytes + 16 * static_cast<int64_t>(random() % 3);
      std::array<std::vector<int32_t>, 2> indices;
      for (std::vector<int32_t>& side : indices) {
        side.resize(pages + 2);
        std::iota(side.begin(), side.end(), 0);
        std::ranges::shuffle(side, random);
        side.resize(pages);
      }
      const MappedCache to = writer.map({}, cache.offer(writer.request(), 1, ++ticket));
      cache.revoke(is_revoked ? 1 : 0, ticket);
      writer.write({static_cast<std::byte*>(from.get()), kBytes}, {indices[0], stride, 32}, to,
                   {indices[1], stride + 16, 64}, page_bytes);
      for (int page = 0; page < pages && !is_revoked; ++page) {
        std::ranges::copy(source.subspan(32 + indices[0][page] * stride, page_bytes),
                          &expected[64 + indices[1][page] * (stride + 16)]);
      }
      Bytes found(kBytes);
      stream.copy(found.data(), cache.data(), kBytes);
      stream.synchronize(Deadline(kPeerTimeout));
      EXPECT_EQ(std::memcmp(found.data(), expected.data(), kBytes), 0)
          << pages << " pages of " << page_bytes << (is_revoked ? ", revoked" : "");
      EXPECT_FALSE(cache.is_writing(writer.request(), ticket));
    }
  }
}

// The owner revokes in the middle of many long writes.
TEST_P(PageWriteTest, NothingLandsOnceARevokedTicketIsNotBeingWritten) {
  const int64_t bytes = on_gpu() ? 128 << 20 : 1 << 20;
  SharedCache cache(open(), {bytes, 1}, kPeerTimeout);
  PeerWriter writer(open(), kPeerTimeout);
  const Memory zeros = device->allocate(bytes);
  const std::unique_ptr<PeerMemory> owner = open();
  uint64_t* const last_word = word_at(cache.data(), bytes - 8);
  const auto read_last_word = [&] {
    uint64_t value = 0;
    owner->load({&value, 1}, last_word, Deadline(kPeerTimeout));
    return value;
  };
  for (uint64_t ticket = 1; ticket <= 5; ++ticket) {
    const MappedCache to = writer.map({}, cache.offer(writer.request(), 0, ticket));
    owner->store(last_word, ticket, Deadline(kPeerTimeout));
    std::jthread prefiller([&](const std::stop_token& stop) {
      const std::array<int32_t, 1> page{};
      while (!stop.stop_requested()) {
        for (int write = 0; write < 8; ++write)
          writer.write({static_cast<std::byte*>(zeros.get()), static_cast<size_t>(bytes)}, {page}, to, {page},
                       bytes);
        writer.stream().synchronize(Deadline(kPeerTimeout));
      }
    });
    ASSERT_TRUE(eventually([&] { return read_last_word() == 0; }));
    cache.revoke(0, ticket);
    const Deadline deadline(kPeerTimeout);
    while (cache.is_writing(writer.request(), ticket)) ASSERT_FALSE(deadline.passed());
    owner->store(last_word, ticket, deadline);
    prefiller.request_stop();
    prefiller.join();
    EXPECT_EQ(read_last_word(), ticket);
  }
}

INSTANTIATE_TEST_SUITE_P(On, PageWriteTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

struct FakeRack {
  bool exports = false;  // Whether it has fabric handles.
  std::string import_failure;
  bool maps_other_memory = false;
  std::atomic<DeviceKind> kind = DeviceKind::kCpu;
  std::atomic<bool> is_unreachable = false;  // Its hosts then do not say which allocations have been freed.
  std::atomic<bool> hangs = false;           // Its device then runs no signal.
  std::mutex mutex;
  /// The first byte of a fabric handle is its index here, plus one.
  std::vector<std::pair<Descriptor, std::weak_ptr<void>>> exported;
  std::atomic<int> imports = 0;
  std::atomic<int> mappings = 0;
};

class RackMemory final : public PeerMemory, SharedAllocator {
 public:
  explicit RackMemory(FakeRack& rack) : rack_(rack) {}

  [[nodiscard]] DeviceKind kind() const override { return rack_.kind; }
  SharedAllocator& allocator() override { return *this; }
  Stream& stream() override { return rack_.hangs ? hung_ : host_->stream(); }
  void write(const PageWrite& write) override { host_->write(write); }
  void store(uint64_t* word, uint64_t value, const Deadline& deadline) override {
    host_->store(word, value, deadline);
  }
  void load(std::span<uint64_t> values, const uint64_t* words, const Deadline& deadline) override {
    host_->load(values, words, deadline);
  }

 private:
  struct HungStream final : Stream {
    void copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
    void zero(void* /*to*/, int64_t /*bytes*/) override {}
    void signal(uint32_t* /*word*/, uint32_t /*value*/) override {}
    std::unique_ptr<Event> create_event() override { throw Error("the device is hung"); }
    std::function<void()> capture(std::function<void()> work) override { return work; }
  };

  Shareable allocate(int64_t bytes, Reach reach) override {
    require(reach != Reach::kFabric || rack_.exports, "there is no IMEX channel");
    Shareable shareable = host_->allocator().allocate(bytes, Reach::kHost);
    if (reach != Reach::kFabric) return shareable;
    const std::scoped_lock lock(rack_.mutex);
    rack_.exported.emplace_back(std::move(shareable.descriptor), shareable.memory);
    shareable.fabric[0] = static_cast<std::byte>(rack_.exported.size());
    return shareable;
  }
  std::shared_ptr<void> map(const Descriptor& descriptor, int64_t bytes) override {
    ++rack_.imports;
    require(rack_.import_failure.empty(), rack_.import_failure);
    const std::shared_ptr<void> memory = rack_.maps_other_memory
                                             ? host_->allocator().allocate(bytes, Reach::kProcess).memory
                                             : host_->allocator().map(descriptor, bytes);
    ++rack_.mappings;
    return {memory.get(), [memory, &rack = rack_](void* /*data*/) { --rack.mappings; }};
  }
  std::shared_ptr<void> map_fabric(const FabricHandle& handle, int64_t bytes) override {
    const std::scoped_lock lock(rack_.mutex);
    return map(rack_.exported.at(static_cast<size_t>(handle[0]) - 1).first, bytes);
  }
  bool is_freed(const FabricHandle& handle) override {
    const std::scoped_lock lock(rack_.mutex);
    return !rack_.is_unreachable && rack_.exported.at(static_cast<size_t>(handle[0]) - 1).second.expired();
  }

  FakeRack& rack_;
  std::unique_ptr<PeerMemory> host_ = host_peer_memory();
  HungStream hung_;
};

/// The parameter says whether the decoder has fabric handles. A cache has two pages of 64 bytes.
class PeerHandoffTest : public testing::TestWithParam<bool> {
 protected:
  static constexpr int64_t kCacheBytes = 128;
  static constexpr TransferId kSent = 100;  // A transfer's id on the prefiller is this much higher.

  PeerHandoffTest() {
    rack.exports = GetParam();
    cache.emplace(std::make_unique<RackMemory>(rack), SharedLayout{kCacheBytes, 2}, kPeerTimeout);
    receiver.emplace(setup("the decoder", cache->data()), shutdown, &*cache);
  }

  KvConnector::Setup setup(const std::string& name, void* data, Seconds timeout = kPeerTimeout) {
    KvConnector::Setup setup{
        .cache = {.data = static_cast<std::byte*>(data),
                  .bytes = kCacheBytes,
                  .layers = 1,
                  .parts = {{CachePart::Kind::kPages, Tensor(data, DType::kF32, {2, 1, 16}), Share::all(1)}}},
        .transfer = {.provider = "local", .name = name, .timeout = timeout},
        .listener = [this](ConnectorOutput output) {
          const std::scoped_lock lock(mutex);
          outputs[output.transfer_id] = std::move(output);
        }};
    setup.hardware = transfer::open_hardware(setup.transfer);
    return setup;
  }

  std::unique_ptr<PeerWriter> writer() {
    return std::make_unique<PeerWriter>(std::make_unique<RackMemory>(rack), kPeerTimeout);
  }

  ConnectorOutput latest(TransferId transfer_id) {
    const std::scoped_lock lock(mutex);
    return outputs[transfer_id];
  }

  std::string outcome(TransferId transfer_id) {
    return eventually([&] { return latest(transfer_id).finished; }) ? latest(transfer_id).failure
                                                                    : "unfinished";
  }

  /// Computes the prefiller's page 0, which goes to the decoder's `page`.
  void send(KvSender& sender, TransferId transfer_id, int32_t page) {
    receiver->execute({.transfer_id = transfer_id});
    const ConnectorOutput opened = latest(transfer_id);
    sender.execute({.transfer_id = kSent + transfer_id,
                    .reservation = {.transfer_id = transfer_id,
                                    .pages = {page},
                                    .layouts = opened.layouts,
                                    .addresses = {opened.address}}});
    sender.begin_step({{.transfer_id = kSent + transfer_id, .pages = {0}, .final_length = 1}}, *stream)(0);
    sender.end_step([](size_t /*chunk*/) { return true; });
  }

  /// Claims a transfer as a prefiller would, and returns the reply. The decoder then aborts the transfer.
  ClaimReply claim_and_abort(TransferId transfer_id, const MapRequest& request) {
    receiver->execute({.transfer_id = transfer_id, .reservation = {.slot = 1}});
    decoder = stalled.connect(latest(transfer_id).address);
    stalled.send(decoder, encode(Claim{.transfer_id = transfer_id, .senders = 1, .map = request}));
    ClaimReply reply;
    while (reply.descriptor.empty()) reply = decode_claim_reply(stalled.receive(kPeerTimeout).value().bytes);
    receiver->execute({.transfer_id = transfer_id, .abort = true});
    return reply;
  }

  /// Leaves the decoder with an aborted transfer whose prefiller has begun a write and never ends it.
  std::unique_ptr<PeerWriter> stop_within_write(TransferId transfer_id) {
    std::unique_ptr<PeerWriter> within = writer();
    const MappedCache to = within->map({}, claim_and_abort(transfer_id, within->request()).offer.value());
    std::atomic_ref(word_at(to.memory.get(), to.offer.layout.writing(to.offer.writer_index))[3]) =
        to.offer.ticket;
    return within;
  }

  [[nodiscard]] bool has_arrived(int64_t page) const {
    return std::memcmp(static_cast<std::byte*>(cache->data()) + 64 * page, source.data(), 64) == 0;
  }

  Bytes source = Bytes(kCacheBytes, std::byte{7});
  FakeRack rack;
  ShutdownState shutdown;
  std::mutex mutex;
  std::map<TransferId, ConnectorOutput> outputs;
  std::unique_ptr<Device> device = open_cpu(1);
  std::unique_ptr<Stream> stream = device->create_stream();
  transfer::TransferEngine stalled{{.provider = "local", .name = "the stalled prefiller"}};
  transfer::Peer decoder{};
  std::optional<SharedCache> cache;
  std::optional<KvReceiver> receiver;
};

TEST_P(PeerHandoffTest, ACacheIsMappedOnceAndUnmappedWhenItsDecoderHasGone) {
  KvSender sender(setup("the prefiller", source.data()), shutdown, writer());
  for (const TransferId transfer_id : {1, 2}) {
    send(sender, transfer_id, static_cast<int32_t>(transfer_id) - 1);
    EXPECT_EQ(outcome(transfer_id) + outcome(kSent + transfer_id), "");
    EXPECT_TRUE(has_arrived(transfer_id - 1));
  }
  EXPECT_EQ(std::pair(rack.imports.load(), rack.mappings.load()), std::pair(1, 1));
  receiver.reset();
  cache.reset();
  EXPECT_TRUE(eventually([&] { return rack.mappings == 0; }));
}

TEST_P(PeerHandoffTest, ACacheThatCannotBeMappedIsWrittenOverTheTransport) {
  TransferId transfer_id = 0;
  for (const std::string cause : {"it is in another rack", "reads wrongly through its mapping"}) {
    rack.maps_other_memory = transfer_id > 0;
    rack.import_failure = rack.maps_other_memory ? "" : cause;
    rack.imports = 0;
    std::memset(cache->data(), 0, kCacheBytes);
    testing::internal::CaptureStderr();
    KvSender sender(setup("the prefiller", source.data()), shutdown, writer());
    for (const int32_t page : {0, 1}) {
      send(sender, ++transfer_id, page);
      EXPECT_EQ(outcome(transfer_id) + outcome(kSent + transfer_id), "");
      EXPECT_TRUE(has_arrived(page));
    }
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_THAT(
        log, testing::AllOf(HasSubstr("the prefiller writes to the decoder over local"), HasSubstr(cause)));
    EXPECT_EQ(std::ranges::count(log, '\n'), 1);
    EXPECT_EQ(std::pair(rack.imports.load(), rack.mappings.load()), std::pair(1, 0));
  }
}

TEST_P(PeerHandoffTest, OnlyAFabricReachesAnotherHostAndNoGpuMapsHostMemory) {
  // No inbox has an even name.
  const ClaimReply elsewhere = claim_and_abort(1, {.writer = 2, .sentinel = {std::byte{1}}});
  EXPECT_EQ(elsewhere.offer.has_value(), rack.exports);
  EXPECT_EQ(elsewhere.map_obstacle, rack.exports
                                        ? ""
                                        : "the two are on different hosts or network namespaces, and the "
                                          "decoder has no fabric handles (there is no IMEX channel)");
  EXPECT_EQ(claim_and_abort(2, {.writer = 2, .on_gpu = 1}).map_obstacle, "only one of the two is on a GPU");
  EXPECT_THAT(claim_and_abort(3, {.writer = 2}).map_obstacle, HasSubstr("no IMEX channel"));
}

TEST_P(PeerHandoffTest, APageOutsideTheCacheFailsTheTransfer) {
  KvSender sender(setup("the prefiller", source.data()), shutdown, writer());
  TransferId transfer_id = 0;
  for (const int32_t page : {2, -1, INT32_MAX}) {
    send(sender, ++transfer_id, page);
    EXPECT_THAT(outcome(kSent + transfer_id), HasSubstr("pages outside the decoder's cache"));
  }
}

TEST_P(PeerHandoffTest, AWriteThatNeverEndsShutsThePrefillerDown) {
  rack.hangs = true;
  KvSender sender(setup("the prefiller", source.data(), Seconds(1)), shutdown, writer());
  send(sender, 1, 0);
  std::string cause;
  ASSERT_TRUE(eventually([&] {
    try {
      shutdown.check();
    } catch (const Error& error) {
      cause = error.what();
    }
    return !cause.empty();
  }));
  EXPECT_THAT(cause, HasSubstr("did not finish a write to peer memory within 1 s"));
  EXPECT_FALSE(latest(1).finished);
}

// One prefiller stalls between writes, and one in the middle of a write. Only the first can be cut off.
TEST_P(PeerHandoffTest, AStalledPrefillersPagesAreReusedOnlyWhenItCanWriteNoMore) {
  const std::unique_ptr<PeerWriter> between = writer();
  const MappedCache late = between->map({}, claim_and_abort(1, between->request()).offer.value());
  std::unique_ptr<PeerWriter> within = stop_within_write(2);

  EXPECT_EQ(outcome(1), "its prefiller was cut off");
  const std::array<int32_t, 1> page{};
  between->write(source, {page}, late, {page}, 64);
  EXPECT_FALSE(has_arrived(0));
  std::this_thread::sleep_for(Seconds(0.4));
  EXPECT_FALSE(latest(2).finished);

  if (rack.exports) {
    stalled.send(decoder, encode(WritesStopped{{.transfer_id = 2}}));
  } else {
    within.reset();  // Its socket closes, as when its process is killed.
  }
  EXPECT_EQ(outcome(2), "its prefiller was cut off");
}

// The transport sees neither prefiller end. A GPU that a debugger has halted looks like one whose process
// died.
TEST_P(PeerHandoffTest, AWriteThatAGpuNeverEndsHoldsItsPagesUntilItsProcessIsKnownToHaveEnded) {
  constexpr Seconds kTimeout{1.5};
  receiver.emplace(setup("the decoder", cache->data(), kTimeout), shutdown, &*cache);
  rack.kind = DeviceKind::kCuda;
  rack.is_unreachable = true;
  const std::unique_ptr<PeerWriter> halted = stop_within_write(1);
  std::unique_ptr<PeerWriter> killed = stop_within_write(2);
  killed.reset();
  if (rack.exports) {
    std::this_thread::sleep_for(3 * kTimeout);
    EXPECT_FALSE(latest(2).finished);
    rack.is_unreachable = false;
  }
  EXPECT_EQ(outcome(2), "its prefiller was cut off");
  EXPECT_FALSE(latest(1).finished);
}

INSTANTIATE_TEST_SUITE_P(By, PeerHandoffTest, testing::Bool(),
                         [](const auto& test) { return test.param ? "fabric_handle" : "descriptor"; });

}  // namespace
}  // namespace shunter
