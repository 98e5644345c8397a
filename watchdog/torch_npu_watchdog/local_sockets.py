"""Sockets between one user's processes on one machine. They have no file, so none is left."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")  # Pid, user and group.


def listen(name: str) -> socket.socket:
    """Raises OSError if the name is taken."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(f"\0{name}")
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


def connect(name: str, timeout: float) -> socket.socket:
    """Raises OSError if nobody listens, or another user does."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(timeout)
        connection.connect(f"\0{name}")
        own_peer(connection)
    except OSError:
        connection.close()
        raise
    return connection


def own_peer(connection: socket.socket) -> int:
    """The pid at the other end. Raises PermissionError if that is another user's process."""
    option = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(option)
    if user != os.geteuid():
        raise PermissionError(f"the other end of the socket belongs to user {user}")
    return int(pid)
