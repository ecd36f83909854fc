#include <algorithm>
#include <cstring>
#include <thread>

#include "support/backend.h"

namespace shunter::test {
namespace {

constexpr Seconds kTimeout{60};

TEST_P(OpTest, DeviceDescribesItself) {
  EXPECT_EQ(device().kind(), GetParam().kind);
  EXPECT_FALSE(device().name().empty());
  EXPECT_GT(device().memory().free_bytes, 0);
  EXPECT_LE(device().memory().free_bytes, device().memory().total_bytes);
}

TEST_P(OpTest, DeviceMemoryIsAlignedAndZeroEvenWhenReused) {
  for (const int64_t bytes : {1, 1, 4097, 4097, 5 << 20, 5 << 20}) {
    for (const bool host : {false, true}) {
      const Memory memory = host ? device().allocate_host(bytes) : device().allocate(bytes);
      EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % 256, 0);
      auto content = download<uint8_t>({memory.get(), DType::kFP8, {bytes}});
      EXPECT_EQ(std::ranges::count(content, 0), bytes);
      std::ranges::fill(content, 1);
      copy_and_wait(memory.get(), content.data(), bytes);
    }
  }
}

TEST_P(OpTest, DeviceRefusesWhatCannotFitAndCarriesOn) {
  try {
    device().allocate(2 * device().memory().total_bytes);
    ADD_FAILURE() << "twice the device's memory was allocated";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("free"), std::string::npos) << error.what();
  }
  run_case("afterwards", [&] {
    const FillRandom op{.out = poisoned(DType::kF32, {1}), .mean = 3, .deviation = 0};
    ops().fill_random(op);
    EXPECT_EQ(floats(op.out)[0], 3);
  });
}

TEST_P(OpTest, DeviceCopiesAndZeroesInOrderFromAnyThread) {
  auto words = random().permutation(1000);
  const Tensor first = upload(words);
  const Tensor second = poisoned(DType::kI32, first.shape());
  const Memory host = device().allocate_host(first.bytes());
  const auto event = stream().create_event();
  for (const int64_t zeroed : {3, 500}) {
    std::thread([&] {
      stream().zero(first.data<int32_t>() + 1, zeroed * size_of(DType::kI32));
      stream().copy(second.data(), first.data(), first.bytes());
      stream().copy(host.get(), second.data(), first.bytes());
      event->record();
    }).join();
    event->wait(Deadline(kTimeout));
    EXPECT_TRUE(event->done());
    std::fill_n(words.begin() + 1, zeroed, 0);
    EXPECT_EQ(std::memcmp(host.get(), words.data(), first.bytes()), 0);
  }
}

TEST_P(OpTest, DeviceReplaysACaptureOnNewInputs) {
  constexpr int32_t kWidth = 64;
  const Input table = random_input(act(), {4, kWidth});
  const Memory host = device().allocate_host(sizeof(int32_t));
  const GatherRows op{
      .table = table.tensor, .indices = upload<int32_t>({0}), .out = poisoned(act(), {1, kWidth})};
  const auto replay = stream().capture([&] {
    stream().copy(op.indices.data(), host.get(), sizeof(int32_t));
    ops().gather_rows(op);
  });
  EXPECT_TRUE(std::isnan(floats(op.out)[0])) << "capturing ran the work";
  for (const int32_t index : {2, 0, 3}) {
    *static_cast<int32_t*>(host.get()) = index;
    replay();
    EXPECT_TRUE(
        std::ranges::equal(floats(op.out), std::span(table.values).subspan(size_t{kWidth} * index, kWidth)));
  }
}

TEST(Event, WaitGivesUpAtItsDeadline) {
  struct Never : Event {
    void record() override {}
    [[nodiscard]] bool done() const override { return false; }
  };
  EXPECT_THROW(Never().wait(Deadline(Seconds(0.01))), Error);
}

}  // namespace
}  // namespace shunter::test
