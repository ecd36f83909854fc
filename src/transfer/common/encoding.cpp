#include "transfer/common/encoding.h"

#include <random>

#include "base/check.h"

namespace shunter::transfer {

Encoder& Encoder::number(uint64_t value, int bytes) {
  for (int i = 0; i < bytes; ++i) out_.push_back(static_cast<std::byte>(value >> (8 * i)));
  return *this;
}

Encoder& Encoder::blob(ByteView bytes) {
  number(bytes.size(), 2);
  out_.insert(out_.end(), bytes.begin(), bytes.end());
  return *this;
}

void Encoder::seal() { number(checksum(out_)); }

ByteView Decoder::take(size_t bytes) {
  require<InvalidInput>(bytes <= rest_.size(), "the ", what_, " is cut short");
  const ByteView taken = rest_.first(bytes);
  rest_ = rest_.subspan(bytes);
  return taken;
}

uint64_t Decoder::number(int bytes) {
  const ByteView digits = take(bytes);
  uint64_t value = 0;
  for (int i = 0; i < bytes; ++i) value |= std::to_integer<uint64_t>(digits[i]) << (8 * i);
  return value;
}

ByteView Decoder::blob() { return take(number(2)); }

void Decoder::expect_end() const {
  require<InvalidInput>(rest_.empty(), "the ", what_, " has ", rest_.size(), " bytes too many");
}

uint64_t checksum(ByteView bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const std::byte byte : bytes) hash = (hash ^ std::to_integer<uint64_t>(byte)) * 0x100000001b3;
  return hash;
}

uint64_t random_word() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

}  // namespace shunter::transfer
