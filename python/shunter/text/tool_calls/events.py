"""What a reader reports of a call, in terms that belong to no API. Calls never overlap.

The tags tell the events apart, and from reasoning, in a buffered answer's packed form.
"""

import msgspec


class CallOpened(msgspec.Struct, gc=False, array_like=True, tag=1):
    id: str  # A reader leaves this empty unless the model writes ids, and the choice then makes one.
    name: str


class ArgumentText(msgspec.Struct, gc=False, array_like=True, tag=2):
    """A piece of the open call's arguments. The pieces become a whole JSON object only if the call closes."""

    text: str


class CallClosed(msgspec.Struct, gc=False, array_like=True, tag=3):
    pass


CallEvent = CallOpened | ArgumentText | CallClosed
