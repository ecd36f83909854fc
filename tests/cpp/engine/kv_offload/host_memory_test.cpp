// The ranks' side of the host tier: its size, its pinning, and the bytes that it copies.

#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <deque>
#include <future>

#include <random>

#include "engine/kv_offload/cache_copier.h"
#include "engine/kv_offload/host_budget.h"
#include "engine/support/fixtures.h"
#include "ops/arena.h"

namespace shunter {
namespace {

using testing::HasSubstr;

constexpr int64_t kGibibyte = int64_t{1} << 30;

class HostBudgetTest : public testing::Test {
 protected:
  HostBudgetTest() {
    write("proc/meminfo", text("MemTotal: ", 1000 << 20, " kB\nMemAvailable: ", 800 << 20, " kB\n"));
  }

  void write(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((folder.path() / name).parent_path());
    folder.write(name, content);
  }

  [[nodiscard]] int64_t planned(std::optional<int64_t> wanted, int gpus = 1) const {
    return plan_host_memory(wanted, memory_for_host_tier(folder.path()), share_of_gpus(gpus, folder.path()))
        .bytes;
  }

  ModelFolder folder;
};

TEST_F(HostBudgetTest, TheDefaultLeavesRoomForTheServersOfOtherGpus) {
  EXPECT_EQ(planned({}), 400 * kGibibyte);
  for (int gpu = 0; gpu < 8; ++gpu) write(text("proc/driver/nvidia/gpus/", gpu, "/information"), "");
  EXPECT_EQ(planned({}, 8), 400 * kGibibyte);
  EXPECT_EQ(planned({}, 2), 100 * kGibibyte);
  EXPECT_EQ(planned(700 * kGibibyte, 2), 700 * kGibibyte);
}

TEST_F(HostBudgetTest, AContainersLimitBoundsEverySize) {
  write("proc/self/cgroup", "0::/pod\n");
  write("sys/fs/cgroup/pod/memory.max", text(64 * kGibibyte));
  write("sys/fs/cgroup/pod/memory.current", text(24 * kGibibyte));
  EXPECT_EQ(planned({}), 20 * kGibibyte);
  EXPECT_EQ(planned(500 * kGibibyte), 36 * kGibibyte);
}

TEST_F(HostBudgetTest, OnlyTheNumaNodesThatItMayUseCount) {
  write("sys/devices/system/node/has_cpu", "0-1\n");
  write("sys/devices/system/node/has_memory", "0-2\n");  // The last is a GPU's.
  for (int node = 0; node < 3; ++node)
    write(text("sys/devices/system/node/node", node, "/meminfo"),
          text("Node ", node, " MemFree: ", 100 << 20, " kB\n"));
  EXPECT_EQ(planned({}), 100 * kGibibyte);
  write("proc/self/status", "Name:\tshunter\nMems_allowed_list:\t1-2\nvoluntary_ctxt_switches:\t3\n");
  EXPECT_EQ(planned({}), 50 * kGibibyte);
}

TEST(HostPoolTest, ItPinsAheadOfItsUseUntilMemoryRunsOut) {
  std::atomic<int> slabs = 0;
  std::atomic<int> reported_most = 0;
  HostPool pool({.blocks = 100,
                 .block_bytes = 16 << 20,
                 .blocks_ahead = 6,
                 .pin =
                     [&](std::byte* /*slab*/, int64_t /*bytes*/) {
                       require(++slabs <= 3, "the test has no more");
                       return Memory();
                     },
                 .on_resize = [&](PoolSize size) { reported_most = size.most; }});
  EXPECT_EQ(pool.size().ready, 0);
  pool.start();
  ASSERT_TRUE(eventually([&] { return pool.size().ready == 8; }));
  EXPECT_EQ(slabs, 2);
  pool.use(7);
  ASSERT_TRUE(eventually([&] { return reported_most == 12; }));
  EXPECT_EQ(pool.size().ready, 12);
}

/// A TP rank's cache of each kind of part: split, held by pairs, held by all, strided, and of odd sizes.
struct RankCache {
  static constexpr int kTensor = 4;
  static constexpr int kLayers = 5;
  static constexpr int kRows = 9;  // It has this many pages, and rows of state.
  static constexpr int64_t kBytes = 12 << 20;

  /// With `is_regular` it has only large parts, which are copied without the staging buffer.
  RankCache(Device& device, int rank, bool is_regular)
      : memory(device.allocate(kBytes)), stream(device.create_stream()) {
    using Kind = CachePart::Kind;
    Arena arena(memory.get(), kBytes);
    const Shard shard{{.tensor = kTensor}, rank};
    for (int layer = 0; layer < kLayers; ++layer) {
      if (is_regular) {
        parts.push_back({Kind::kPages, arena.take(DType::kBF16, {kRows, 1, 64, 900}), shard.heads(4), layer});
        parts.push_back({Kind::kPages, arena.take(DType::kBF16, {kRows, 1, 64, 100}), Share::all(1), layer});
        continue;
      }
      if (layer % 2 == 0) {
        parts.push_back({Kind::kPages, arena.take(DType::kBF16, {kRows, 2, 64, 160}), shard.heads(8), layer});
        parts.push_back({Kind::kPages, arena.take(DType::kFP8, {kRows, 1, 7, 3}), shard.heads(2), layer});
        parts.push_back({Kind::kPages, arena.take(DType::kF32, {kRows, 1, 16, 24}), Share::all(1), layer});
        continue;
      }
      parts.push_back({Kind::kState, arena.take(DType::kF32, {kRows, 1, 300, 301}), shard.heads(4), layer});
      const Tensor ring = arena.take(DType::kBF16, {kRows, 4, 50});
      parts.push_back({Kind::kRing, ring.slice(2, 0, 10), shard.heads(2), layer});
      parts.push_back({Kind::kRing, ring.slice(2, 10, 40), shard.heads(4), layer});
    }
  }

  /// Calls visit(offset in `memory`, value) for each byte of page or row `index`. Ranks that hold a head have
  /// the same values for it, which depend on `content`.
  void for_bytes(bool pages, int index, int content, const auto& visit) const {
    for (const CachePart& part : parts) {
      if ((part.kind == CachePart::Kind::kPages) != pages) continue;
      std::minstd_rand random(1 + content + 100 * (&part - parts.data()) + 10'000 * part.heads.first);
      const Tensor row = part.tensor[index];
      for (int64_t entry = 0; entry < row.size(0); ++entry) {
        const int64_t start = row[entry].data<std::byte>() - static_cast<std::byte*>(memory.get());
        for (int64_t byte = 0, end = row[entry].bytes(); byte < end; ++byte)
          visit(start + byte, static_cast<uint8_t>(random() >> 8U));
      }
    }
  }

  Memory memory;
  std::unique_ptr<Stream> stream;
  std::vector<CachePart> parts;
};

class CacheCopierTest : public testing::TestWithParam<std::tuple<std::string, bool>> {};

TEST_P(CacheCopierTest, EveryRankGetsItsOwnHeadsBackAndNothingElseChanges) {
  const bool on_gpu = std::get<0>(GetParam()) == "cuda";
  const bool is_regular = std::get<1>(GetParam());
  if (on_gpu && !cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
  const std::unique_ptr<Device> device = on_gpu ? open_cuda() : open_cpu(1);
  const Deadline deadline(Seconds(120));
  // The pool holds three of the four TP ranks, as when they span nodes, so one has no partner here.
  constexpr Share kLocal{1, 3, RankCache::kTensor};
  std::deque<RankCache> caches;
  for (int rank = kLocal.first; rank < kLocal.total; ++rank) caches.emplace_back(*device, rank, is_regular);
  const HostLayout first(caches[0].parts, kLocal.first, kLocal);
  EXPECT_EQ(first.block_bytes, is_regular ? 5 * 64 * (3 * 900 + 100) * 2
                                          : round_up(3 * (3 * 2 * 64 * 160 * 2 + 2 * 32 + 16 * 24 * 4), 256));

  const auto blocks = static_cast<int>((80 << 20) / first.block_bytes);  // They take two slabs.
  HostPool::Options options{.blocks = blocks,
                            .block_bytes = first.block_bytes,
                            .blocks_ahead = blocks,
                            .on_resize = [](PoolSize /*size*/) {}};
  if (on_gpu)
    options.pin = [](std::byte* slab, int64_t bytes) { return cuda::pin_host_memory(0, slab, bytes); };
  HostPool pool(options);
  pool.start();
  ASSERT_TRUE(eventually([&] { return pool.size().ready == blocks; }));
  int seam = 1;
  while (pool.continues_slab(seam)) ++seam;
  CopyJob store{
      .id = 1, .pages = {3, 0, 8, 4}, .page_blocks = {seam, seam + 5, seam - 1, seam + 1}, .state_row = 5};
  for (int block = 0; block < first.state_blocks; ++block) store.state_blocks.push_back(block + block / 2);
  CopyJob load = store;
  std::tie(load.id, load.is_load, load.pages, load.state_row) =
      std::tuple(2, true, std::vector{1, 2, 7, 3}, 0);

  ShutdownState shutdown;
  std::atomic<int> finished = 0;
  std::deque<CacheCopier> copiers;
  std::vector<std::vector<uint8_t>> images;
  for (RankCache& cache : caches) {
    std::vector<uint8_t>& image = images.emplace_back(RankCache::kBytes, 0xAB);
    const auto write = [&](int64_t offset, uint8_t value) { image[offset] = value; };
    for (const int32_t page : store.pages) cache.for_bytes(true, page, page, write);
    cache.for_bytes(false, store.state_row, 0, write);
    cache.stream->copy(cache.memory.get(), image.data(), RankCache::kBytes);
    cache.stream->synchronize(deadline);
    for (size_t page = 0; page < load.pages.size(); ++page)
      cache.for_bytes(true, load.pages[page], store.pages[page], write);
    cache.for_bytes(false, load.state_row, 0, write);
    const auto rank = static_cast<int>(kLocal.first + std::ssize(copiers));
    const int sharers = rank == 2 ? 2 : 1;  // With sharers, even the smallest runs are not staged.
    copiers.emplace_back(*device, sharers, HostLayout(cache.parts, rank, kLocal), deadline.budget(), shutdown)
        .start(pool, [&](CopyId /*id*/) { ++finished; });
  }
  for (const CopyJob& job : {store, load}) {
    for (CacheCopier& copier : copiers) copier.execute({.jobs = {job}, .urgent = {is_regular ? 0 : job.id}});
    ASSERT_TRUE(eventually([&] { return finished == job.id * kLocal.count; }));
  }
  for (size_t rank = 0; rank < caches.size(); ++rank) {
    std::vector<uint8_t> found(RankCache::kBytes);
    caches[rank].stream->copy(found.data(), caches[rank].memory.get(), RankCache::kBytes);
    caches[rank].stream->synchronize(deadline);
    EXPECT_TRUE(found == images[rank]) << "rank " << rank;
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, CacheCopierTest,
                         testing::Combine(testing::Values("cpu", "cuda"), testing::Bool()),
                         [](const auto& info) {
                           return text(std::get<1>(info.param) ? "regular_" : "ragged_",
                                       std::get<0>(info.param));
                         });

TEST(HostTierTest, NodesRestoreWhetherDpRanksLieWithinOrSpanThem) {
  const ReservedPort port;
  const ModelFolder folder(
      family_config("qwen3_5_moe_text", false, {{"num_key_value_heads", "2"}, {"num_experts", "6"}}));
  const std::vector<Request> requests{{random_prompt(160, 1), {.max_tokens = 4, .seed = 1}},
                                      {random_prompt(100, 2), {.max_tokens = 4, .seed = 2}}};
  Engine alone(folder.options("dummy"));
  const std::vector<Completion> expected = complete(alone, requests);
  for (const auto& [tensor, data] : {std::pair{1, 4}, {2, 1}, {2, 3}}) {
    EngineOptions options = folder.options("dummy");
    options.kv_offloading_size = 0.01;
    options.master_port = port.number;
    options.nnodes = 2;
    options.tensor_parallel_size = tensor;
    options.data_parallel_size = data;
    auto other = std::async(std::launch::async, [options]() mutable {
      options.node_rank = 1;
      return std::make_unique<Engine>(options);
    });
    Engine engine(options);
    const std::unique_ptr<Engine> follower = other.get();
    EXPECT_LE(engine.info().kv_offloading_bytes, 0.01 * kGibibyte + 1);
    // The copies of one prompt go to every DP rank.
    complete(engine, std::vector(data, requests[0]));
    complete(engine, {requests[1]});
    ASSERT_TRUE(engine.reset_prefix_cache(/*keeps_host_tier=*/true));
    const std::vector<Completion> restored = complete(engine, requests);
    expect_alike(restored, expected, true);
    EXPECT_EQ(restored[0].cached_tokens, 128) << tensor << "x" << data;
  }
}

TEST(HostTierTest, LatentsAreStoredOnceForAllTpRanks) {
  const ModelFolder folder(family_config("deepseek_v3", false));
  EngineOptions options = folder.options("dummy");
  options.kv_offloading_size = 0.01;
  const int64_t alone = Engine(options).info().kv_offloading_tokens;
  options.tensor_parallel_size = 2;
  EXPECT_EQ(Engine(options).info().kv_offloading_tokens, alone);
  EXPECT_EQ(alone / kPageTokens, kGibibyte / 100 / (2 * kPageTokens * (32 + 16) * 4));
}

TEST(HostTierTest, BadSizesAreRefusedAndImpossibleOnesShrink) {
  const ModelFolder folder;
  EngineOptions options = folder.options("dummy");
  EXPECT_EQ(Engine(options).info().kv_offloading_bytes, 0);
  for (const double size : {-1.0, std::nan(""), 1e30}) {
    options.kv_offloading_size = size;
    EXPECT_THAT(refusal(options), HasSubstr("kv_offloading_size is"));
  }
  options.kv_offloading_size = 1e-9;
  EXPECT_EQ(Engine(options).info().kv_offloading_bytes, 0);
  options.kv_offloading_size = 1e6;
  EXPECT_LT(Engine(options).info().kv_offloading_bytes, memory_for_host_tier().total_bytes);
  options.enable_prefix_caching = false;
  EXPECT_THAT(refusal(options), HasSubstr("needs enable_prefix_caching"));
}

}  // namespace
}  // namespace shunter
