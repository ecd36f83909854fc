#include "base/tensor.h"

#include <gtest/gtest.h>

#include <array>

#include "base/check.h"

namespace shunter {
namespace {

TEST(Tensor, ViewsShareItsMemory) {
  std::array<float, 24> storage{};
  const Tensor tensor(storage.data(), DType::kF32, {2, 3, 4});
  EXPECT_EQ(tensor.bytes(), sizeof(storage));
  EXPECT_EQ(tensor[1].shape(), (Shape{3, 4}));
  EXPECT_EQ(tensor[1][2].data<float>(), &storage[20]);
  EXPECT_TRUE(tensor[1].is_dense());

  const Tensor columns = tensor.reshape({6, 4}).slice(1, 1, 2);
  EXPECT_EQ(columns.data<float>(), &storage[1]);
  EXPECT_EQ(columns.size(-1), 2);
  EXPECT_EQ(columns.stride(0), 4);
  EXPECT_FALSE(columns.is_dense());
}

TEST(Tensor, RefusesViewsThatDoNotFit) {
  std::array<float, 12> storage{};
  const Tensor tensor(storage.data(), DType::kF32, {3, 4});
  EXPECT_THROW((void)tensor.slice(1, 3, 2), Error);
  EXPECT_THROW((void)tensor.slice(2, 0, 1), Error);
  EXPECT_THROW(tensor[-1], Error);
  EXPECT_THROW((void)tensor.reshape({5, 2}), Error);
  EXPECT_THROW((void)tensor.slice(1, 0, 2).reshape({6}), Error);
  EXPECT_THROW((Shape{1, 2, 3, 4, 5}), Error);
}

TEST(Tensor, IsAbsentOnlyWithoutAShape) {
  EXPECT_FALSE(Tensor());
  EXPECT_TRUE(Tensor(nullptr, DType::kF32, {0, 4}));
}

TEST(Require, ThrowsTheChosenKindWithItsValues) {
  EXPECT_NO_THROW(require(true, "unused"));
  try {
    require<InvalidInput>(false, "got ", Shape{64, 2048}, " in ", DType::kFP8);
    ADD_FAILURE() << "nothing was thrown";
  } catch (const InvalidInput& error) {
    EXPECT_STREQ(error.what(), "got [64, 2048] in F8_E4M3");
  }
}

}  // namespace
}  // namespace shunter
