#include "transfer/core/wire.h"

#include <algorithm>

#include "base/check.h"

namespace shunter::transfer {
namespace {

// These spell "SHAD", "SHDE" and "SHME".
constexpr uint32_t kAddressMark = 0x44414853;
constexpr uint32_t kDescriptorMark = 0x45444853;
constexpr uint32_t kEnvelopeMark = 0x454d4853;

Encoder begin_record(Bytes& out, uint32_t mark) {
  Encoder encoder(out);
  encoder.number(mark, 4).number(kWireVersion, 4);
  return encoder;
}

Decoder open_record(ByteView bytes, uint32_t mark, const char* what) {
  require<InvalidInput>(bytes.size() >= 16 && bytes.size() <= kWireMessageBytes, "the ", what, " has ",
                        bytes.size(), " bytes, but one has 16 to ", kWireMessageBytes);
  const ByteView content = bytes.first(bytes.size() - 8);
  Decoder decoder(content, what);
  require<InvalidInput>(decoder.number(4) == mark, "these ", bytes.size(), " bytes are no ", what);
  const uint64_t version = decoder.number(4);
  require<InvalidInput>(version == kWireVersion, "the ", what, " is of protocol version ", version,
                        ", but this engine speaks ", kWireVersion);
  require<InvalidInput>(Decoder(bytes.last(8), what).number() == checksum(content), "the ", what,
                        " is corrupt: its checksum is wrong");
  return decoder;
}

/// Replaces control characters, because names end up in error messages and logs.
std::string printable(ByteView bytes) {
  require<InvalidInput>(bytes.size() <= kMaxNameBytes, "an address holds a name of ", bytes.size(), " bytes");
  std::string name(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  std::replace_if(
      name.begin(), name.end(), [](unsigned char letter) { return letter < 0x20 || letter == 0x7f; }, '?');
  return name;
}

}  // namespace

Bytes encode(const Address& address) {
  Bytes out;
  Encoder encoder = begin_record(out, kAddressMark);
  encoder.number(address.session).blob(std::as_bytes(std::span(address.provider)));
  encoder.blob(std::as_bytes(std::span(address.name))).number(address.revokes_writes ? 1 : 0, 1);
  for (const Bytes& endpoint : address.endpoints) encoder.blob(endpoint);
  encoder.seal();
  return out;
}

Address decode_address(ByteView bytes) {
  Decoder decoder = open_record(bytes, kAddressMark, "engine address");
  Address address{.session = decoder.number(),
                  .provider = printable(decoder.blob()),
                  .name = printable(decoder.blob()),
                  .revokes_writes = decoder.number(1) != 0};
  while (!decoder.empty()) {
    const ByteView endpoint = decoder.blob();
    address.endpoints.emplace_back(endpoint.begin(), endpoint.end());
  }
  require<InvalidInput>(!address.endpoints.empty() && address.endpoints.size() <= kMaxNics,
                        "the engine address has ", address.endpoints.size(), " NICs");
  return address;
}

Bytes encode(const Descriptor& descriptor) {
  Bytes out;
  Encoder encoder = begin_record(out, kDescriptorMark);
  encoder.blob(encode(descriptor.owner)).number(descriptor.region).number(descriptor.bytes);
  for (const RemoteKey& key : descriptor.keys) encoder.number(key.address).number(key.key);
  encoder.seal();
  return out;
}

Descriptor decode_descriptor(ByteView bytes) {
  Decoder decoder = open_record(bytes, kDescriptorMark, "region descriptor");
  Descriptor descriptor{.owner = decode_address(decoder.blob()),
                        .region = decoder.number(),
                        .bytes = static_cast<int64_t>(decoder.number())};
  require<InvalidInput>(descriptor.bytes > 0, "the region descriptor has a size of ", descriptor.bytes);
  while (!decoder.empty()) descriptor.keys.push_back({.address = decoder.number(), .key = decoder.number()});
  require<InvalidInput>(
      descriptor.keys.empty() || descriptor.keys.size() == descriptor.owner.endpoints.size(),
      "the region descriptor has ", descriptor.keys.size(), " keys for ", descriptor.owner.endpoints.size(),
      " NICs");
  return descriptor;
}

void encode(const Envelope& envelope, Bytes& out) {
  Encoder encoder = begin_record(out, kEnvelopeMark);
  encoder.number(static_cast<uint8_t>(envelope.type), 1).number(envelope.from).number(envelope.to);
  encoder.number(envelope.generation, 4).number(envelope.token).number(envelope.copies, 1);
  encoder.number(envelope.accepted ? 1 : 0, 1).blob(envelope.body).seal();
}

Envelope decode_envelope(ByteView bytes) {
  Decoder decoder = open_record(bytes, kEnvelopeMark, "message");
  const Envelope envelope{.type = static_cast<MessageType>(decoder.number(1)),
                          .from = decoder.number(),
                          .to = decoder.number(),
                          .generation = static_cast<uint32_t>(decoder.number(4)),
                          .token = decoder.number(),
                          .copies = static_cast<int>(decoder.number(1)),
                          .accepted = decoder.number(1) != 0,
                          .body = decoder.blob()};
  decoder.expect_end();
  require<InvalidInput>(envelope.type <= MessageType::kUnpack, "the message has the unknown type ",
                        static_cast<int>(envelope.type));
  require<InvalidInput>(envelope.copies >= 1 && envelope.copies <= kMaxNics, "the message claims ",
                        envelope.copies, " copies");
  return envelope;
}

}  // namespace shunter::transfer
