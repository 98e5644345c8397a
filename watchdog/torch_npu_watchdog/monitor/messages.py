"""What monitors say to each other. They form a tree, whose root diagnoses."""

import zlib
from enum import IntFlag

import msgspec
from msgspec import Struct

from torch_npu_watchdog.board.records import Incident, RankState
from torch_npu_watchdog.diagnosis.signatures import Signatures

_LARGEST_REPORT = 64 << 20
_decode_states = msgspec.msgpack.Decoder(list[RankState]).decode


class Severity(IntFlag):
    """What a node sees in its ranks. Anything but NONE has the root ask for all ranks' states."""

    NONE = 0
    SLOW = 1  # Its ranks keep waiting, perhaps for a straggler.
    WAITING = 2
    LEAVING = 4  # A rank waits to hear that its calls were the same as its peers'.
    FAILED = 8


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Digest(_Message):
    """Up, a few times a second, for the sender's whole subtree. Its size is bounded."""

    node: int
    nodes: int
    severity: int
    is_connected: bool
    signatures: Signatures


class Heartbeat(_Message):
    """Down, as often."""

    epoch: int  # Chooses the channels whose signatures go into a digest.
    is_connected: bool  # Whether all monitors have been in touch.
    is_urgent: bool  # Whether a fatal verdict may be near.


class StateRequest(_Message):
    """Down, when some node's severity is not NONE."""

    number: int
    is_urgent: bool = False
    with_timings: bool = False
    stacks_wanted: list[int] = []
    histories_wanted: list[int] = []
    is_for_histories: bool = False  # Then only the nodes of those ranks report.


class Report(Struct, array_like=True, gc=False):
    """One node's ranks. The nodes that pass it on do not open it."""

    node: int
    data: bytes
    age: float = 0

    @classmethod
    def of(cls, node: int, states: list[RankState], compress: bool = True) -> "Report":
        """Packs a node's states. One that is not sent is not worth compressing."""
        return cls(node, zlib.compress(msgspec.msgpack.encode(states), int(compress)))

    def states(self) -> list[RankState]:
        """Unpacks the states, or none if it is malformed."""
        try:
            return _decode_states(zlib.decompressobj().decompress(self.data, _LARGEST_REPORT))
        except (ValueError, RecursionError, zlib.error):
            return []


class StateResponse(_Message):
    """Up, once the sender's children have answered or gone."""

    number: int
    reports: list[Report]


class Release(_Message):
    """Down: these ranks, which are leaving, agree with their peers."""

    ranks: list[int]  # As `pack_ranks` gives them.


class Announcement(_Message):
    """Down. A fatal one also goes up, in case the tree was split."""

    incident: Incident


class FinalReports(_Message):
    """The last reports of nodes whose ranks have all gone. Up, or else down from a root."""

    reports: list[Report]


class FinalReportsAck(_Message):
    nodes: int


Message = (
    Digest
    | Heartbeat
    | StateRequest
    | StateResponse
    | Release
    | Announcement
    | FinalReports
    | FinalReportsAck
)

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Message).decode
