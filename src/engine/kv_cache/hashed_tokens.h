#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shunter {

/// A hash of a request's cache salt and of its tokens up to the end of one page.
using PageHash = uint64_t;

/// The start of a sequence, as the prefix cache reads it.
struct TokenView {
  std::span<const int32_t> tokens;
  std::string_view salt;
  std::span<const PageHash> page_hashes;  // There is one for each full page of `tokens`, at least.

  [[nodiscard]] int size() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] TokenView first(int count) const { return {tokens.first(count), salt, page_hashes}; }
};

/// A sequence's tokens. Each page is hashed once, when it fills, however many caches are searched for it.
/// Copies share the prompt and its hashes until they append to it.
class HashedTokens {
 public:
  /// `size` reads only the object's first int, and most calls of `append` only this many of its first bytes.
  static constexpr size_t kAppendBytes = 34 * sizeof(int32_t);

  /// `salt` is `Request::cache_salt`.
  explicit HashedTokens(std::shared_ptr<const std::vector<int32_t>> prompt, std::string salt = "");
  explicit HashedTokens(std::vector<int32_t> prompt, std::string salt = "");

  /// Takes a copy of the prompt, with room to grow. The first `append` does so otherwise.
  void unshare();
  void append(int32_t token);

  [[nodiscard]] int size() const { return size_; }
  /// Unlike `size` and most calls of `append`, this and `view` reach into the list's own memory.
  [[nodiscard]] const std::vector<int32_t>& tokens() const;
  [[nodiscard]] const std::string& salt() const { return salt_; }
  [[nodiscard]] const std::vector<PageHash>& page_hashes() const {
    return prompt_ ? *prompt_hashes_ : page_hashes_;
  }
  [[nodiscard]] TokenView view() const { return {tokens(), salt_, page_hashes()}; }

 private:
  void hash_full_pages();
  void store_recent() const;

  int size_ = 0;
  // The latest tokens wait here. With thousands of long sequences, a write to the end of each list in each
  // step would miss the TLB every time, and take half of the engine loop's time.
  mutable int recent_count_ = 0;
  std::array<int32_t, 32> recent_{};
  // `unshare` copies these two into the next two, and resets them.
  std::shared_ptr<const std::vector<int32_t>> prompt_;
  std::shared_ptr<const std::vector<PageHash>> prompt_hashes_;
  mutable std::vector<int32_t> tokens_;
  std::vector<PageHash> page_hashes_;
  std::string salt_;
};

}  // namespace shunter
