"""What a reader reports of a call, in terms that belong to no API. Calls never overlap."""

import msgspec


class CallOpened(msgspec.Struct, gc=False):
    id: str
    name: str


class ArgumentText(msgspec.Struct, gc=False):
    """A piece of the open call's arguments. The pieces become a whole JSON object only if the call closes."""

    text: str


class CallClosed(msgspec.Struct, gc=False):
    pass


CallEvent = CallOpened | ArgumentText | CallClosed
