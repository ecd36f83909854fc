#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <type_traits>
#include <vector>

#include "base/check.h"
#include "engine/front_link/fields.h"
#include "shunter/engine.h"

// The encoding of the engine's records. Both ends of a link are one build on one host, so numbers go as they
// lie in memory. A field of a type that is not handled here stops the build.
namespace shunter::front_link {

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;

template <typename T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <typename T, template <typename...> typename Template>
inline constexpr bool kIs = false;
template <template <typename...> typename Template, typename... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

/// Appends to a message.
class Encoder {
 public:
  explicit Encoder(Bytes& bytes) : bytes_(bytes) {}

  void operator()(const auto&... values) { (write(values), ...); }

 private:
  template <typename T>
  void write(const T& value) {
    if constexpr (Scalar<T>) {
      append(std::as_bytes(std::span(&value, 1)));
    } else if constexpr (kIs<T, std::optional>) {
      write(value.has_value());
      if (value) write(*value);
    } else if constexpr (kIs<T, std::pair>) {
      (*this)(value.first, value.second);
    } else if constexpr (kIs<T, std::shared_ptr>) {
      write_shared(value);
    } else if constexpr (std::ranges::range<T>) {
      require(value.size() <= UINT32_MAX, "a list of ", value.size(), " items is too long to send");
      write(static_cast<uint32_t>(value.size()));
      if constexpr (Scalar<std::ranges::range_value_t<T>>) {
        append(std::as_bytes(std::span(value)));
      } else {
        for (const auto& item : value) write(item);
      }
    } else {
      visit_fields(value, *this);
    }
  }

  /// What several pointers of a message share is sent once, and is shared again at the other end.
  void write_shared(const auto& pointer) {
    write(pointer != nullptr);
    if (pointer == nullptr) return;
    const auto index = static_cast<size_t>(std::ranges::find(shared_, pointer.get()) - shared_.begin());
    write(index);
    if (index < shared_.size()) return;
    shared_.push_back(pointer.get());
    write(*pointer);
  }

  void append(ByteView bytes) { bytes_.insert(bytes_.end(), bytes.begin(), bytes.end()); }

  Bytes& bytes_;
  std::vector<const void*> shared_;
};

/// Reads what an Encoder wrote. It throws if the message is too short.
class Decoder {
 public:
  explicit Decoder(ByteView bytes) : rest_(bytes) {}

  void operator()(auto&... values) { (read(values), ...); }

  template <typename T>
  T take() {
    T value{};
    read(value);
    return value;
  }

 private:
  template <typename T>
  void read(T& value) {
    if constexpr (Scalar<T>) {
      copy_to(std::as_writable_bytes(std::span(&value, 1)));
    } else if constexpr (kIs<T, std::optional>) {
      value.reset();
      if (take<bool>()) value = take<typename T::value_type>();
    } else if constexpr (kIs<T, std::pair>) {
      (*this)(value.first, value.second);
    } else if constexpr (kIs<T, std::shared_ptr>) {
      value = take_shared<std::remove_const_t<typename T::element_type>>();
    } else if constexpr (kIs<T, std::map>) {
      const auto pairs = take<std::vector<std::pair<typename T::key_type, typename T::mapped_type>>>();
      value = T(pairs.begin(), pairs.end());
    } else if constexpr (std::ranges::range<T>) {
      const auto size = take<uint32_t>();
      require(size <= rest_.size(), kCutShort);
      value.resize(size);
      if constexpr (Scalar<typename T::value_type>) {
        copy_to(std::as_writable_bytes(std::span(value)));
      } else {
        for (auto& item : value) read(item);
      }
    } else {
      visit_fields(value, *this);
    }
  }

  template <typename T>
  std::shared_ptr<T> take_shared() {
    if (!take<bool>()) return nullptr;
    const auto index = take<size_t>();
    if (index < shared_.size()) return std::static_pointer_cast<T>(shared_[index]);
    auto pointer = std::make_shared<T>();
    shared_.push_back(pointer);
    read(*pointer);
    return pointer;
  }

  void copy_to(std::span<std::byte> bytes) {
    require(bytes.size() <= rest_.size(), kCutShort);
    if (!bytes.empty()) std::memcpy(bytes.data(), rest_.data(), bytes.size());
    rest_ = rest_.subspan(bytes.size());
  }

  static constexpr const char* kCutShort = "a message between the engine and a front process is cut short";

  ByteView rest_;
  std::vector<std::shared_ptr<void>> shared_;
};

}  // namespace shunter::front_link
