#include "engine/handoff/notes.h"

#include "engine/nodes/fields.h"

namespace shunter {

Bytes encode(const Note& note) {
  return std::visit([&](const auto& body) { return pack(static_cast<uint8_t>(note.index()), body); }, note);
}

Bytes encode(const Verdict& verdict) { return pack(verdict.claim, verdict.descriptor); }

Note decode_note(ByteView bytes) {
  Reader fields(bytes);
  uint8_t index = 0;
  fields(index);
  Note note = index == 0 ? Note(Claim{}) : index == 1 ? Note(Receipt{}) : Note(Stopped{});
  std::visit(fields, note);
  return note;
}

Verdict decode_verdict(ByteView bytes) {
  Verdict verdict;
  unpack(bytes, verdict.claim, verdict.descriptor);
  return verdict;
}

}  // namespace shunter
