#include "checkpoint/json.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <unordered_set>

#include "checkpoint/input_file.h"

namespace shunter {
namespace {

constexpr size_t kDeepestNesting = 32;
constexpr size_t kLongestQuote = 200;

std::string shortened(const std::string& quote) {
  return quote.size() > kLongestQuote ? quote.substr(0, kLongestQuote) + "..." : quote;
}

/// A SAX handler that refuses bad syntax, and what the parser would let through: repeated keys and deep
/// nesting.
class SaxValidator {
 public:
  explicit SaxValidator(std::string file) : file_(std::move(file)) {}

  bool start_object(size_t /*size*/) {
    require<InvalidInput>(keys_.size() < kDeepestNesting, file_, " is nested more than ", kDeepestNesting,
                          " levels deep");
    keys_.emplace_back();
    return true;
  }
  bool end_object() {
    keys_.pop_back();
    return true;
  }
  bool start_array(size_t size) { return start_object(size); }
  bool end_array() { return end_object(); }
  bool key(const std::string& name) {
    if (!keys_.back().insert(name).second)
      throw InvalidInput(text(file_, ": ", printable(name), " appears twice"));
    return true;
  }
  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const std::exception& error) {
    const std::string detail = error.what();  // "[json.exception.KIND] DETAIL"
    throw InvalidInput(text(file_, " is not valid JSON:", shortened(detail.substr(detail.find(']') + 1))));
  }

  static bool null() { return true; }
  static bool boolean(bool /*value*/) { return true; }
  static bool number_integer(int64_t /*value*/) { return true; }
  static bool number_unsigned(uint64_t /*value*/) { return true; }
  static bool number_float(double /*value*/, const std::string& /*source*/) { return true; }
  static bool string(const std::string& /*value*/) { return true; }
  static bool binary(const nlohmann::json::binary_t& /*value*/) { return true; }

 private:
  std::string file_;
  std::vector<std::set<std::string>> keys_;  // The keys so far in each object or list that is open.
};

nlohmann::json parse_object(std::string_view source, const std::string& file) {
  SaxValidator validator(file);
  nlohmann::json::sax_parse(source, &validator);
  nlohmann::json root = nlohmann::json::parse(source);
  require<InvalidInput>(root.is_object(), file, " holds a JSON ", root.type_name(),
                        ", but must hold an object");
  return root;
}

}  // namespace

std::string printable(const std::string& name) {
  const auto is_plain = [](char letter) { return letter >= ' ' && letter <= '~'; };
  if (std::ranges::all_of(name, is_plain)) return shortened(name);
  const std::string quoted = nlohmann::json(name).dump(-1, ' ', /*ensure_ascii=*/true);
  return shortened(quoted.substr(1, quoted.size() - 2));
}

struct Json::Document {
  Document(std::string name, std::string_view source, std::optional<InputFile> opened = {})
      : file(std::move(name)), root(parse_object(source, file)), input(std::move(opened)) {}

  std::string file;
  nlohmann::json root;
  std::optional<InputFile> input;
  mutable std::mutex mutex;  // It guards both sets.
  mutable std::unordered_set<const nlohmann::json*> looked_up;
  mutable std::unordered_set<const nlohmann::json*> passed_over;
};

Json::Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key)
    : document_(std::move(document)),
      value_(value == nullptr || value->is_null() ? nullptr : value),
      key_(std::move(key)) {}

Json Json::read(const std::filesystem::path& path, int64_t most_bytes, std::string_view overrides) {
  InputFile file(path);
  require<InvalidInput>(file.size() <= most_bytes, file.name(), " has ", file.size(),
                        " bytes, but the limit is ", most_bytes);
  const std::string source = file.read(0, file.size());
  const auto document = std::make_shared<Document>(path.filename(), source, std::move(file));
  if (!overrides.empty()) {
    document->root.update(parse_object(overrides, "hf_overrides"));
    document->file += " with hf_overrides";
  }
  return {document, &document->root, ""};
}

Json Json::parse(std::string_view source, const std::string& file) {
  const auto document = std::make_shared<const Document>(file, source);
  return {document, &document->root, ""};
}

Json Json::member(const std::string& key) const {
  expect(!*this || value_->is_object(), "must be an object");
  const nlohmann::json* value = *this && value_->contains(key) ? &value_->at(key) : nullptr;
  return {document_, value, key_.empty() ? key : key_ + "." + key};
}

bool Json::true_by_default(const std::string& key) const {
  return (*this)[key].boolean_or(!*this || !value_->contains(key));
}

Json Json::operator[](const std::string& key) const {
  Json found = member(key);
  const std::scoped_lock lock(document_->mutex);
  document_->looked_up.insert(found.value_);
  return found;
}

Json Json::or_else(const Json& other) const {
  if (!*this && !other) return {document_, nullptr, text(key_, " or ", other.key_)};
  if (*this && other && *value_ != *other.value_) refuse(other.describe());
  return *this ? *this : other;
}

int64_t Json::integer(int64_t least, int64_t most) const {
  const double number = *this && value_->is_number() ? value_->get<double>() : std::nan("");
  expect(number == std::floor(number) && number >= static_cast<double>(least) &&
             number <= static_cast<double>(most),
         "must be a whole number from ", least, " to ", most);
  return static_cast<int64_t>(number);
}

double Json::positive() const {
  const double number = *this && value_->is_number() ? value_->get<double>() : 0;
  expect(number >= std::numeric_limits<float>::min() && number <= std::numeric_limits<float>::max(),
         "must be a positive number that fits in float32");
  return number;
}

bool Json::boolean() const {
  expect(*this && value_->is_boolean(), "must be true or false");
  return value_->get<bool>();
}

bool Json::is_string() const { return *this && value_->is_string(); }

std::string Json::string() const {
  expect(is_string(), "must be a string");
  return value_->get<std::string>();
}

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  if (!*this) return items;
  expect(value_->is_array(), "must be a list");
  for (const auto& item : *value_) {
    items.push_back({document_, &item, key_ + "[" + std::to_string(items.size()) + "]"});
  }
  return items;
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  expect(*this && value_->is_object(), "must be an object");
  std::vector<std::pair<std::string, Json>> members;
  for (const auto& member : value_->items()) members.emplace_back(member.key(), (*this)[member.key()]);
  return members;
}

void Json::pass_over(std::initializer_list<const char*> keys) const {
  const std::scoped_lock lock(document_->mutex);
  for (const char* key : keys) document_->passed_over.insert(member(key).value_);
}

void Json::pass_over_same_as(const Json& other) const {
  if (!*this || !other) return;
  for (const auto& entry : value_->items()) {
    const Json twin = other.member(entry.key());
    if (twin && *twin.value_ == entry.value()) pass_over({entry.key().c_str()});
  }
}

std::vector<std::string> Json::unread_keys() const {
  const std::scoped_lock lock(document_->mutex);
  std::vector<std::string> keys;
  std::vector<Json> objects{*this};
  for (size_t next = 0; next < objects.size(); ++next) {
    const Json object = objects[next];
    if (!object || !object.value_->is_object()) continue;
    for (const auto& entry : object.value_->items()) {
      const Json found = object.member(entry.key());
      if (!found || document_->passed_over.contains(found.value_)) continue;
      document_->looked_up.contains(found.value_) ? objects.push_back(found)
                                                  : keys.push_back(printable(found.key_));
    }
  }
  return keys;
}

const std::string& Json::file() const { return document_->file; }

void Json::require_unchanged() const {
  if (const std::optional<InputFile>& input = document_->input) input->require_unchanged();
}

size_t Json::checksum() const { return std::hash<std::string>()(value_->dump()); }

void Json::refuse(const std::string& reason) const {
  throw InvalidInput(text(document_->file, ": ", describe(), ", but ", reason));
}

std::string Json::describe() const {
  return text(printable(key_), " is ", *this ? shortened(value_->dump()) : "missing");
}

}  // namespace shunter
