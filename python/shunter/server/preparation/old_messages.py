"""Drops a conversation's oldest messages, for a request that prefers that to a context overflow."""

from bisect import bisect_left
from dataclasses import replace

from shunter.api.neutral.request import Conversation
from shunter.generation.model import Model
from shunter.text.context_overflow import ContextOverflow

SYSTEM_ROLES = ("system", "developer")
ANSWER_SHARE = 0.25  # Without `max_tokens`, a shortened prompt leaves this much of the context to the answer.


def without_old_messages(
    chat: Conversation, model: Model, max_tokens: int | None, cache_salt: bytes
) -> Conversation:
    """The leading system messages and the user's last message stay, and a result goes with its call. If even
    the last round does not fit beside those, the conversation that is returned is still too long."""
    messages, context = chat.messages, model.info.max_model_len

    def fits(shortened: Conversation, room: int) -> bool:
        try:
            tokens = model.encode(shortened.render(model), add_special_tokens=False, cache_salt=cache_salt)
        except ContextOverflow:
            return False
        return len(tokens) + room <= context

    if fits(chat, max_tokens or 1):
        return chat
    roles = [message.role for message in messages]
    head = next((place for place, role in enumerate(roles) if role not in SYSTEM_ROLES), len(roles))
    question = [place for place, role in enumerate(roles) if role == "user"][-1:]

    def starting_at(cut: int) -> Conversation:
        kept = [messages[place] for place in question if place < cut]
        return replace(chat, messages=[*messages[:head], *kept, *messages[cut:]])

    # Many templates insist that a user speaks first, so an assistant's turn starts only after the question.
    starts = [
        place
        for place in range(head + 1, len(roles))
        if roles[place] == "user" or (roles[place] == "assistant" and place > max(question, default=0))
    ]
    if not starts:
        return chat
    room = max_tokens or int(ANSWER_SHARE * context)
    return starting_at(starts[bisect_left(starts[:-1], True, key=lambda cut: fits(starting_at(cut), room))])
