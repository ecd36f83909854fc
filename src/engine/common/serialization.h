#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "base/check.h"
#include "shunter/transfer_types.h"

// Messages between nodes hold plain values as they lie in memory, and lists of them after their length. Nodes
// check that they speak the same protocol when they connect.
namespace shunter {

using transfer::Bytes;
using transfer::ByteView;

class Writer {
 public:
  void operator()(const auto&... fields) { (write(fields), ...); }

  void each(const auto& list, auto visit) {
    write(uint64_t{list.size()});
    for (const auto& item : list) visit(item);
  }
  void maybe(const auto& item, auto visit) {
    write(item.has_value());
    if (item) visit(*item);
  }

  Bytes take() { return std::move(bytes_); }

 private:
  template <typename T>
  void write(const T& field) {
    ByteView bytes;
    if constexpr (std::is_trivially_copyable_v<T>) {
      bytes = std::as_bytes(std::span(&field, 1));
    } else {
      write(uint64_t{field.size()});
      bytes = std::as_bytes(std::span(field));
    }
    append(bytes);
  }

  // If this is inlined, GCC 12 warns of overflows that cannot happen.
  [[gnu::noinline]] void append(ByteView bytes) { bytes_.insert(bytes_.end(), bytes.begin(), bytes.end()); }

  Bytes bytes_;
};

/// Reads what a Writer wrote. It throws if the message is too short.
class Reader {
 public:
  explicit Reader(ByteView bytes) : rest_(bytes) {}

  void operator()(auto&... fields) { (read(fields), ...); }

  void each(auto& list, auto visit) {
    list.resize(length());
    for (auto& item : list) visit(item);
  }
  void maybe(auto& item, auto visit) {
    bool present = false;
    read(present);
    if (present) visit(item.emplace());
  }

 private:
  size_t length() {
    uint64_t count = 0;
    read(count);
    require(count <= rest_.size(), "a message from another node is cut short");
    return count;
  }

  template <typename T>
  void read(T& field) {
    std::span<std::byte> bytes;
    if constexpr (std::is_trivially_copyable_v<T>) {
      bytes = std::as_writable_bytes(std::span(&field, 1));
    } else {
      field.resize(length());
      bytes = std::as_writable_bytes(std::span(field));
    }
    require(bytes.size() <= rest_.size(), "a message from another node is cut short");
    std::ranges::copy(rest_.first(bytes.size()), bytes.begin());
    rest_ = rest_.subspan(bytes.size());
  }

  ByteView rest_;
};

/// Returns a message with these fields.
Bytes pack(const auto&... fields) {
  Writer writer;
  writer(fields...);
  return writer.take();
}

void unpack(ByteView bytes, auto&... fields) { Reader{bytes}(fields...); }

}  // namespace shunter
