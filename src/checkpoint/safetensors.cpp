#include "checkpoint/safetensors.h"

#include <algorithm>
#include <cstring>

namespace shunter {
namespace {

constexpr uint64_t kLargestHeader = 100'000'000;  // This is the format's own limit.
constexpr int64_t kLargestFile = int64_t{1} << 48;

/// A tensor, and its range of the bytes that follow the header.
struct Entry {
  StoredTensor tensor;
  int64_t begin;
  int64_t end;
};

std::string header_of(const InputFile& file) {
  uint64_t length = 0;
  const auto size = static_cast<uint64_t>(file.size());
  require<InvalidInput>(size >= sizeof(length), file.name(), " is truncated: it has only ", size, " bytes");
  std::memcpy(&length, file.read(0, sizeof(length)).data(), sizeof(length));
  require<InvalidInput>(length <= kLargestHeader, file.name(),
                        " is not a safetensors file: its header claims ", length, " bytes, but the limit is ",
                        kLargestHeader);
  require<InvalidInput>(sizeof(length) + length <= size, file.name(),
                        " is truncated: its header ends at byte ", sizeof(length) + length,
                        ", but the file has ", size);
  return file.read(sizeof(length), static_cast<int64_t>(length));
}

DType read_dtype(const Json& json) {
  const std::string name = json.string();
  if (name == "BF16") return DType::kBF16;
  if (name == "F16") return DType::kF16;
  if (name == "F32") return DType::kF32;
  if (name == "F8_E4M3") return DType::kFP8;
  if (name == "F8_E8M0") return DType::kE8M0;
  if (name == "U8") return DType::kU8;
  if (name == "I8") return DType::kI8;
  if (name == "I32") return DType::kI32;
  if (name == "I64") return DType::kI64;
  json.refuse("Shunter reads only BF16, F16, F32, F8_E4M3, F8_E8M0, U8, I8, I32 and I64");
}

Shape read_shape(const Json& json) {
  json.expect(static_cast<bool>(json), "must be a list");
  std::vector<int64_t> sizes;
  int64_t elements = 1;
  for (const Json& size : json.items()) {
    sizes.push_back(size.integer(1, kLargestFile / elements));
    elements *= sizes.back();
  }
  // Only tensors that are passed over, such as a vision model's convolution, have so many axes.
  for (; sizes.size() > Shape::kMaxRank; sizes.pop_back()) sizes[sizes.size() - 2] *= sizes.back();
  return Shape(sizes);
}

Entry read_entry(const std::string& name, const Json& json, const InputFile& file) {
  const StoredTensor tensor{name, read_dtype(json["dtype"]), read_shape(json["shape"]), 0, &file};
  const Json range = json["data_offsets"];
  const std::vector<Json> offsets = range.items();
  range.expect(offsets.size() == 2, "must be a start and an end");
  const int64_t begin = offsets[0].integer(0, kLargestFile);
  const int64_t end = offsets[1].integer(0, kLargestFile);
  const int64_t bytes = tensor.rows() * tensor.row_bytes();
  range.expect(end - begin == bytes, tensor.dtype, " of shape ", tensor.shape, " takes ", bytes, " bytes");
  return {tensor, begin, end};
}

}  // namespace

std::vector<StoredTensor> list_tensors(const InputFile& file) {
  const std::string header = header_of(file);
  std::vector<Entry> entries;
  for (const auto& [name, json] : Json::parse(header, file.name()).members()) {
    if (name != "__metadata__") entries.push_back(read_entry(name, json, file));
  }
  std::ranges::sort(entries, {}, &Entry::begin);

  const auto data_start = static_cast<int64_t>(sizeof(uint64_t) + header.size());
  const int64_t data_bytes = file.size() - data_start;
  std::vector<StoredTensor> tensors;
  int64_t covered = 0;
  for (auto& [tensor, begin, end] : entries) {
    require<InvalidInput>(begin == covered, tensor.label(), " starts at byte ", begin,
                          " of the data, but the tensors before it end at ", covered);
    require<InvalidInput>(end <= data_bytes, tensor.label(), " ends at byte ", end,
                          " of the data, but there are only ", data_bytes, ": the file is truncated");
    covered = end;
    tensor.offset = data_start + begin;
    tensors.push_back(std::move(tensor));
  }
  require<InvalidInput>(covered == data_bytes, file.name(), " has ", data_bytes - covered,
                        " stray bytes after its last tensor");
  return tensors;
}

}  // namespace shunter
