"""A worker's memory files. Each holds one rank's state of one step: a header, then the content."""

import mmap
import os
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

HEADER = struct.Struct("<6Q2?q")
CONTENT_AT = 64


class Version(NamedTuple):
    """One save of all ranks. A step that is done again after a failure gets another."""

    step: int
    origin: int  # When its `MemoryCheckpoint` was made.


class Header(NamedTuple):
    """What a slot holds. All zeros is nothing."""

    step: int
    origin: int
    rank: int
    world_size: int
    size: int
    checksum: int = 0
    is_whole: bool = False
    is_doubted: bool = False
    due: int = -1  # The last step so far that was meant for the folder.

    @property
    def version(self) -> Version:
        """The save that it is a part of."""
        return Version(self.step, self.origin)

    def start_checksum(self) -> Any:
        """A hash that has taken in whose state this is, and takes the content next."""
        import xxhash

        return xxhash.xxh3_64(repr(self[:5]).encode())


class Slot:
    """One file. It is marked as whole only after its content, so a kill leaves no torn one."""

    def __init__(self, file: int) -> None:
        self.file = file
        self._memory = memoryview(b"")
        self._verified: Header | None = None

    @property
    def header(self) -> Header:
        """Read from the file each time."""
        return Header(*HEADER.unpack(os.pread(self.file, HEADER.size, 0).ljust(HEADER.size, b"\0")))

    @header.setter
    def header(self, header: Header) -> None:
        self._verified = None
        os.pwrite(self.file, HEADER.pack(*header), 0)

    @property
    def capacity(self) -> int:
        """The bytes that it takes from the machine."""
        return os.fstat(self.file).st_size

    def content(self) -> memoryview:
        """Writable. The mapping is kept, since a new one would fault on every page."""
        end = CONTENT_AT + self.header.size
        if len(self._memory) < end:
            # With room for values that grow a little. Otherwise a full machine would be a SIGBUS.
            size = max(self.capacity, end + mmap.PAGESIZE * (self.capacity < end))
            os.posix_fallocate(self.file, 0, size)
            mapping = mmap.mmap(self.file, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            mapping.madvise(mmap.MADV_DONTFORK)
            self._memory = memoryview(mapping)
        return self._memory[CONTENT_AT:end]

    def is_intact(self) -> bool:
        """Whether it is whole, and matches its checksum."""
        header = self.header
        if header.is_whole and header != self._verified and header.size < self.capacity:
            checksum = header.start_checksum()
            checksum.update(self.content())
            self._verified = header if checksum.intdigest() == header.checksum else None
        return header == self._verified


class Slots:
    """All of one worker's. Any thread may claim one."""

    def __init__(self, open_file: Callable[[int], int]) -> None:
        self._open_file = open_file
        self._lock = threading.Lock()
        self.all = [Slot(open_file(0))]
        while self.all[-1].capacity:  # The last is always unused.
            self.all.append(Slot(open_file(len(self.all))))

    def claim(self, header: Header, kept: Version | None) -> Slot:
        """A slot to write to. It gives up all versions but that of `header`, and `kept`."""
        with self._lock:
            for slot in self.all:
                old = slot.header
                if old.origin and (
                    old.version not in (header.version, kept) or old[:3] == header[:3]
                ):
                    slot.header = Header(0, 0, 0, 0, 0)
            # The nearest in size, or unequal ranks would make every file grow to the larger.
            free = [slot for slot in self.all[:-1] if not slot.header.origin] or self.all[-1:]
            slot = min(free, key=lambda each: abs(each.capacity - header.size))
            if slot is self.all[-1]:
                self.all.append(Slot(self._open_file(len(self.all))))
            slot.header = header._replace(is_whole=False)
            return slot

    def find(self, version: Version, rank: int) -> Slot | None:
        """The slot with that rank's part of a version, if it is here and intact."""
        found = (slot for slot in self.all if slot.header[:3] == (*version, rank))
        return next(filter(Slot.is_intact, found), None)

    def close(self) -> None:
        """Lets go of the files. Their keeper does not."""
        while self.all:
            os.close(self.all.pop().file)
