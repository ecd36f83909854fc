#include "engine/kv_transfer/control_messages.h"

#include "engine/common/serialization.h"

namespace shunter {

Bytes encode(const ControlMessage& control) {
  return std::visit([&](const auto& body) { return pack(static_cast<uint8_t>(control.index()), body); },
                    control);
}

Bytes encode(const ClaimReply& reply) { return pack(reply.claim, reply.descriptor); }

ControlMessage decode_control_message(ByteView bytes) {
  Reader fields(bytes);
  uint8_t index = 0;
  fields(index);
  ControlMessage control = index == 0   ? ControlMessage(Claim{})
                           : index == 1 ? ControlMessage(CompletionMessage{})
                                        : ControlMessage(WritesStopped{});
  std::visit(fields, control);
  return control;
}

ClaimReply decode_claim_reply(ByteView bytes) {
  ClaimReply reply;
  unpack(bytes, reply.claim, reply.descriptor);
  return reply;
}

}  // namespace shunter
