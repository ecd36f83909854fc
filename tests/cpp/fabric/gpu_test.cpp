// A small KV transfer between two processes on one GPU. The program starts itself again as the sender.

#include <cuda.h>
#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iomanip>
#include <numeric>
#include <thread>

#include "base/check.h"
#include "device/cuda/cuda_device.h"
#include "gpu_kernels.h"
#include "shunter/transfer.h"
#include "transfer/gpu/gpu_memory.h"

namespace shunter::transfer {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kLayers = 8;
constexpr int kReplays = 2;
constexpr int kPages = 16;  // The pages of one layer. The receiver has room for twice as many.
constexpr int kPageWords = 4096;
constexpr int kLayerWords = kPages * kPageWords;
constexpr int64_t kPageBytes = kPageWords * 4;
constexpr int64_t kLayerBytes = kLayerWords * 4;
constexpr uint32_t kImmediate = 7;
constexpr Seconds kTestTimeout{20};

int32_t place_of(int page) { return (page * 7 + 3) % (2 * kPages); }
uint32_t* words(const Memory& memory) { return static_cast<uint32_t*>(memory.get()); }

std::string to_hex(ByteView bytes) {
  std::string hex;
  for (const std::byte byte : bytes)
    hex += text(std::hex, std::setw(2), std::setfill('0'), static_cast<int>(byte));
  return hex;
}

Bytes from_hex(const std::string& hex) {
  Bytes bytes;
  for (size_t at = 0; at < hex.size(); at += 2)
    bytes.push_back(static_cast<std::byte>(std::stoi(hex.substr(at, 2), nullptr, 16)));
  return bytes;
}

/// Kernels in a graph compute the layers, and the watcher sends each one as it is done.
void send_layers(const std::string& provider, ByteView descriptor) {
  const auto gpu = open_cuda();
  const auto stream = gpu->create_stream();
  const Memory cache = gpu->allocate(kLayers * kLayerBytes);
  std::array<int32_t, kPages> pages{};
  std::iota(pages.begin(), pages.end(), 0);
  std::array<int32_t, kPages> places{};
  std::transform(pages.begin(), pages.end(), places.begin(), place_of);

  Completion sent;
  TransferEngine engine({.provider = provider, .name = "the sender", .gpu = 0, .timeout = kTestTimeout});
  const Region from = engine.register_memory(cache.get(), kLayers * kLayerBytes);
  const RemoteRegion to = engine.import_region(descriptor);
  const Flag progress = engine.make_flag();
  engine.watch(progress, [&](uint32_t before, uint32_t now) {
    for (uint32_t layer = before; layer < now; ++layer) {
      engine.write_pages({.from = from,
                          .from_pages = {pages, kPageBytes, layer * kLayerBytes},
                          .to = to,
                          .to_pages = {places, kPageBytes, layer * 2 * kLayerBytes},
                          .page_bytes = kPageBytes,
                          .immediate = kImmediate},
                         sent.callback());
    }
  });
  const auto replay = stream->capture([&] {
    for (int layer = 0; layer < kLayers / kReplays; ++layer) {
      compute_next_layer(*stream, words(cache), kLayerWords, progress.device);
    }
  });
  for (int round = 0; round < kReplays; ++round) {
    replay();
    sent.wait(kLayers / kReplays);
  }
  engine.unwatch(progress);
}

pid_t start_sender(std::string provider, ByteView descriptor) {
  std::string program = "/proc/self/exe";
  std::string role = "send";
  std::string hex = to_hex(descriptor);
  const std::array<char*, 5> arguments{program.data(), role.data(), provider.data(), hex.data(), nullptr};
  pid_t sender = 0;
  require(posix_spawn(&sender, program.c_str(), nullptr, nullptr, arguments.data(), environ) == 0,
          "cannot start the sender");
  return sender;
}

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string obstacle = cuda_obstacle(); !obstacle.empty()) GTEST_SKIP() << obstacle;
    gpu_ = open_cuda();
    stream_ = gpu_->create_stream();
  }

  void receive_layers(const std::string& provider) {
    constexpr int kWords = kLayers * 2 * kLayerWords;
    const Memory cache = gpu_->allocate(kWords * 4);
    const Memory seen = gpu_->allocate_host(kWords * 4);
    TransferEngine engine({.provider = provider, .name = "the receiver", .gpu = 0, .timeout = kTestTimeout});
    const Region region = engine.register_memory(cache.get(), kWords * 4);
    const Flag arrived = engine.make_flag();
    const Flag state = engine.make_flag();
    engine.expect({.immediate = kImmediate, .count = kLayers, .flag = &arrived});

    copy_once_released(
        *stream_, {arrived.device, kTestTimeout.count(), state.device, words(cache), words(seen), kWords});
    for (const Deadline deadline(kTestTimeout); state.load() == 0 && !deadline.passed();)
      std::this_thread::yield();
    ASSERT_EQ(state.load(), kWaiting);
    int status = -1;
    waitpid(start_sender(provider, region.descriptor()), &status, 0);
    EXPECT_EQ(status, 0);
    stream_->synchronize(Deadline(2 * kTestTimeout));
    ASSERT_EQ(state.load(), kReleased);

    std::vector<uint32_t> expected(kWords);
    for (int layer = 0; layer < kLayers; ++layer) {
      for (int i = 0; i < kLayerWords; ++i) {
        expected[layer * 2 * kLayerWords + place_of(i / kPageWords) * kPageWords + i % kPageWords] =
            word_of(layer, i);
      }
    }
    EXPECT_EQ(std::mismatch(expected.begin(), expected.end(), words(seen)).first - expected.begin(), kWords);
    std::cout << provider
              << (region.staged() ? " staged the pages through pinned memory\n"
                                  : " wrote to the GPU directly\n");
  }

  std::unique_ptr<Device> gpu_;
  std::unique_ptr<Stream> stream_;
};

TEST_F(Gpu, PagesFromAGraphReleaseAKernelInAnotherProcessOverTcp) { receive_layers("tcp"); }
TEST_F(Gpu, PagesFromAGraphReleaseAKernelInAnotherProcessOverShm) { receive_layers("shm"); }

TEST_F(Gpu, ACounterThatTimesOutReleasesNoKernel) {
  Completion counted;
  TransferEngine engine({.provider = "local", .gpu = 0});
  const Flag arrived = engine.make_flag();
  const Flag state = engine.make_flag();
  engine.expect({.immediate = kImmediate, .flag = &arrived, .timeout = Seconds(0.01)}, counted.callback());
  copy_once_released(*stream_, {.flag = arrived.device, .seconds = 0.2, .state = state.device});
  EXPECT_THROW(counted.wait(), TransferError);
  stream_->synchronize(Deadline(kTestTimeout));
  EXPECT_EQ(state.load(), kGaveUp);
}

TEST_F(Gpu, MemoryIsToldApartAndItsEndIsChecked) {
  constexpr int64_t kBytes = 4 << 20;
  const auto memory = open_gpu_memory(0);
  const Memory on_gpu = gpu_->allocate(kBytes);
  const int on_stack = 0;
  EXPECT_TRUE(memory->holds(words(on_gpu) + 1, kBytes - 4));
  EXPECT_FALSE(memory->holds(memory->allocate_pinned(64).get(), 64));
  EXPECT_FALSE(memory->holds(&on_stack, 4));
  EXPECT_THAT([&] { return memory->holds(words(on_gpu) + 1, kBytes); },
              ThrowsMessage<InvalidInput>(HasSubstr("run past their allocation")));
  EXPECT_THROW(open_gpu_memory(1000), InvalidInput);
  EXPECT_THAT(memory->pci_address(), testing::MatchesRegex("[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\\.[0-7]"));

  const std::optional<DmaBuf> exported = memory->export_dmabuf(words(on_gpu) + 25, 10000);
  std::cout << "the driver " << (exported ? "exports" : "does not export") << " DMA-BUF\n";
  if (!exported) return;
  EXPECT_EQ(exported->offset, 100);
  EXPECT_EQ(close(exported->fd), 0);
}

template <typename... Arguments>
CUresult call_driver(const char* name, Arguments... arguments) {
  constexpr int kVersion = 11000;  // Later versions give cuCtxCreate more arguments.
  void* function = nullptr;
  cuda::check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault), name);
  require(function != nullptr, "the driver has no ", name);
  return reinterpret_cast<CUresult (*)(Arguments...)>(function)(arguments...);
}

TEST_F(Gpu, TheCallersContextStaysCurrent) {
  const Memory memory = gpu_->allocate(4096);
  CUcontext own = nullptr;
  ASSERT_EQ(call_driver("cuCtxCreate", &own, 0U, CUdevice{0}), CUDA_SUCCESS);
  {
    TransferEngine engine({.provider = "local", .gpu = 0});
    engine.register_memory(memory.get(), 4096);
    engine.make_flag();
    CUcontext current = nullptr;
    EXPECT_EQ(call_driver("cuCtxGetCurrent", &current), CUDA_SUCCESS);
    EXPECT_EQ(current, own);
    cuda::check(cudaSetDevice(0), "returning to the primary context");
  }
  EXPECT_EQ(call_driver("cuCtxDestroy", own), CUDA_SUCCESS);
}

}  // namespace
}  // namespace shunter::transfer

int main(int argc, char** argv) try {
  if (argc == 4 && std::string(argv[1]) == "send") {
    alarm(60);  // A watcher that is never called would leave the sender waiting.
    shunter::transfer::send_layers(argv[2], shunter::transfer::from_hex(argv[3]));
    return 0;
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
