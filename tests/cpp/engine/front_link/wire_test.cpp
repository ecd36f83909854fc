#include "engine/front_link/wire.h"

#include <gmock/gmock.h>

namespace shunter::front_link {
namespace {

/// Gives every number in `value` a new value that is not its default, and every list some items.
template <typename T>
void scramble(T& value, int& counter) {
  if constexpr (std::is_same_v<T, bool>) {
    value = !value;
  } else if constexpr (Scalar<T>) {
    const int changed = static_cast<int>(value) + 1 + counter++ % 100;
    value = static_cast<T>(changed);
  } else if constexpr (kIs<T, std::optional>) {
    scramble(value.emplace(typename T::value_type{}), counter);
  } else if constexpr (kIs<T, std::shared_ptr>) {
    auto made = std::make_shared<std::remove_const_t<typename T::element_type>>();
    scramble(*made, counter);
    value = made;
  } else if constexpr (kIs<T, std::map>) {
    scramble(value[counter], counter);
  } else if constexpr (kIs<T, std::pair>) {
    scramble(value.first, counter);
    scramble(value.second, counter);
  } else if constexpr (std::ranges::range<T>) {
    value.resize(2);
    for (auto& item : value) scramble(item, counter);
  } else {
    visit_fields(value, [&](auto&... fields) { (scramble(fields, counter), ...); });
  }
}

/// Writes `value` out without the Encoder's help.
template <typename T>
std::string describe(const T& value) {
  std::string description;
  if constexpr (Scalar<T>) {
    description = text(static_cast<double>(value));
  } else if constexpr (kIs<T, std::optional> || kIs<T, std::shared_ptr>) {
    description = value ? describe(*value) : "none";
  } else if constexpr (kIs<T, std::pair>) {
    description = describe(value.first) + describe(value.second);
  } else if constexpr (std::ranges::range<T>) {
    for (const auto& item : value) description += describe(item);
  } else {
    visit_fields(value, [&](const auto&... fields) { ((description += describe(fields)), ...); });
  }
  return "(" + description + ")";
}

Bytes encoded(const auto& value) {
  Bytes bytes;
  Encoder{bytes}(value);
  return bytes;
}

template <typename Record>
class WireTest : public testing::Test {};

using Records = testing::Types<Request, Output, HandoffEvent, AcceptedOrder, EngineInfo, EngineStats,
                               EngineLoad, CacheChanges>;
TYPED_TEST_SUITE(WireTest, Records);

TYPED_TEST(WireTest, EveryFieldCrosses) {
  TypeParam record;
  int counter = 0;
  scramble(record, counter);
  const Bytes bytes = encoded(record);
  auto arrived = Decoder(bytes).take<TypeParam>();
  EXPECT_EQ(describe(arrived), describe(record));

  const Bytes defaults = encoded(TypeParam());
  Decoder{defaults}(arrived);
  EXPECT_EQ(describe(arrived), describe(TypeParam()));
  EXPECT_THROW(Decoder(ByteView(bytes).first(bytes.size() - 1)).take<TypeParam>(), Error);
}

TEST(FieldsTest, AFieldIsFoundWithoutBeingNamed) {
  struct Grown {
    Request request;
    std::optional<int> added;
    std::string last;
  };
  const Bytes bytes = encoded(Grown{.request = {.cache_salt = "salt"}, .added = 7, .last = "end"});
  const auto arrived = Decoder(bytes).take<Grown>();
  EXPECT_EQ(arrived.request.cache_salt, "salt");
  EXPECT_EQ(arrived.added, 7);
  EXPECT_EQ(arrived.last, "end");
}

TEST(FieldsTest, ASharedPromptCrossesOnceAndStaysShared) {
  const SharedPrompt prompt = std::make_shared<std::vector<int32_t>>(100'000, 5);
  std::vector<Request> requests(128, {.shared_prompt = prompt});
  requests[1].shared_prompt = std::make_shared<std::vector<int32_t>>(3, 6);
  const Bytes bytes = encoded(requests);
  EXPECT_LT(bytes.size(), 450'000);
  const auto arrived = Decoder(bytes).take<std::vector<Request>>();
  EXPECT_EQ(*arrived[0].shared_prompt, *prompt);
  EXPECT_THAT(*arrived[1].shared_prompt, testing::ElementsAre(6, 6, 6));
  EXPECT_EQ(arrived[127].shared_prompt, arrived[0].shared_prompt);
}

}  // namespace
}  // namespace shunter::front_link
