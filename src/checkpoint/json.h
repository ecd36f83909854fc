#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/check.h"

namespace shunter {

/// Shortens a name that was read from a file and escapes it as in JSON, so that it is one line of text in a
/// log.
std::string printable(const std::string& name);

/// A JSON value that knows its file and its key, so that every complaint about it names both. A value that is
/// missing or null is absent. Reading an absent value, or one of another type, throws InvalidInput.
///
/// A document remembers which keys have been looked up, so that the others can be reported. Any thread may
/// read it.
class Json {
 public:
  /// Unless `overrides` is empty, it is an object whose members replace those of the file.
  static Json read(const std::filesystem::path& path, int64_t most_bytes, std::string_view overrides = {});
  /// `source` must be an object in which no key is repeated.
  static Json parse(std::string_view source, const std::string& file);

  explicit operator bool() const { return value_ != nullptr; }
  /// Returns a member of this object. Every member of an absent object is absent.
  Json operator[](const std::string& key) const;
  /// Reads a boolean member that is true if missing. A stated null is false, as in transformers.
  [[nodiscard]] bool true_by_default(const std::string& key) const;
  /// Returns whichever of a setting's two spellings is present. If both are, they must agree.
  [[nodiscard]] Json or_else(const Json& other) const;

  [[nodiscard]] int64_t integer(int64_t least, int64_t most) const;
  /// The value must be above zero, and within the range of a float.
  [[nodiscard]] double positive() const;
  [[nodiscard]] double positive_or(double fallback) const { return *this ? positive() : fallback; }
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }
  [[nodiscard]] bool is_string() const;
  [[nodiscard]] std::string string() const;
  /// An absent list has no items.
  [[nodiscard]] std::vector<Json> items() const;
  [[nodiscard]] std::vector<std::pair<std::string, Json>> members() const;

  /// Counts these members, with all that is inside them, as looked up.
  void pass_over(std::initializer_list<const char*> keys) const;
  /// Passes over each member that has the same value in `other`.
  void pass_over_same_as(const Json& other) const;
  /// Returns the keys in this object, at any depth, that have a value and were never looked up. They are
  /// printable.
  [[nodiscard]] std::vector<std::string> unread_keys() const;

  /// The name of the document's file.
  [[nodiscard]] const std::string& file() const;
  /// Throws if the file has changed since it was read. A document that was parsed from memory never changes.
  void require_unchanged() const;

  /// The checksum is the same for values that differ only in spacing and in the order of their keys.
  [[nodiscard]] size_t checksum() const;

  /// Unless `condition` holds, throws "FILE: KEY is VALUE, but " and then `reason`.
  template <typename... Parts>
  void expect(bool condition, const Parts&... reason) const {
    if (!condition) refuse(text(reason...));
  }
  [[noreturn]] void refuse(const std::string& reason) const;

 private:
  struct Document;

  Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key);
  /// Unlike `operator[]`, it does not count as a look-up.
  [[nodiscard]] Json member(const std::string& key) const;
  [[nodiscard]] std::string describe() const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string key_;  // The path from the root, such as "rope_scaling.factor".
};

}  // namespace shunter
