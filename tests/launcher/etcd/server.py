"""Real etcd servers on loopback, and a relay that can cut a client off from one."""

import base64
import contextlib
import selectors
import socket
import threading
import time
import uuid

import requests
from programs import Program, debian_program, eventually, free_port


def new_run_id():
    return uuid.uuid4().hex


class Etcd:
    """A cluster. `tls` is a folder with ca.pem, server.pem/.key and client.pem/.key."""

    def __init__(self, members=1, tls=None, flags=()):
        self._size, self._tls, self._flags = members, tls, flags
        self._session = requests.Session()
        self._session.trust_env = False
        if tls:
            self._session.verify = str(tls / "ca.pem")
            self._session.cert = (str(tls / "client.pem"), str(tls / "client.key"))

    def __enter__(self):
        # Another test may take a port between its choice and its use.
        for attempts_left in (2, 1, 0):
            with contextlib.ExitStack() as stack:
                self._start(stack)
                eventually(lambda: self._has_exited() or all(map(self._is_up, range(self._size))))
                if not self._has_exited():
                    self._stack = stack.pop_all()
                    return self
                assert attempts_left, "\n".join(str(member.outcome()) for member in self.members)

    def __exit__(self, *exception):
        self._session.close()
        self._stack.close()

    @property
    def endpoint(self):
        """The value for --rdzv-endpoint."""
        return ",".join(f"127.0.0.1:{port}" for port in self.ports)

    def post(self, path, request, member=0):
        response = self._session.post(f"{self._urls[member]}/v3/{path}", json=request, timeout=30)
        assert response.ok, response.text
        return response.json()

    def log_in(self, user, password):
        reply = self.post("auth/authenticate", {"name": user, "password": password})
        self._session.headers["Authorization"] = reply["token"]

    def keys(self, containing="", member=0):
        everything = {"key": "AA==", "range_end": "AA==", "keys_only": True}
        pairs = self.post("kv/range", everything, member).get("kvs", ())
        keys = [base64.b64decode(pair["key"]).decode() for pair in pairs]
        return [key for key in keys if containing in key]

    def put(self, key, value):
        key, value = (base64.b64encode(data).decode() for data in (key.encode(), value))
        self.post("kv/put", {"key": key, "value": value})

    def leader(self):
        def leaders():  # None during an election.
            statuses = (self.post("maintenance/status", {}, at) for at in range(self._size))
            return [
                at
                for at, status in enumerate(statuses)
                if status.get("leader") == status["header"]["member_id"]
            ]

        return eventually(leaders)[0]

    def _start(self, stack):
        self.ports = [free_port() for _ in range(self._size)]
        self._urls = [f"http{'s' if self._tls else ''}://127.0.0.1:{port}" for port in self.ports]
        peers = [f"http://127.0.0.1:{free_port()}" for _ in self.ports]
        common = [
            debian_program("etcd"),
            "--initial-cluster=" + ",".join(f"m{i}={peer}" for i, peer in enumerate(peers)),
            f"--initial-cluster-token={new_run_id()}",
            *self._flags,
        ]
        if self._size == 1:  # It waits for an election before it serves.
            common += ["--heartbeat-interval=20", "--election-timeout=100"]
        if self._tls:
            common += [
                f"--cert-file={self._tls}/server.pem",
                f"--key-file={self._tls}/server.key",
                f"--trusted-ca-file={self._tls}/ca.pem",
                "--client-cert-auth",
            ]
        self.members = []
        for i, (url, peer) in enumerate(zip(self._urls, peers, strict=True)):
            own = [f"--name=m{i}", f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
            own += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
            self.members.append(stack.enter_context(Program(common + own)))

    def _has_exited(self):
        return any(member.process.poll() is not None for member in self.members)

    def _is_up(self, member):
        with contextlib.suppress(requests.RequestException):
            url = f"{self._urls[member]}/v3/kv/range"
            return self._session.post(url, json={"key": "AA=="}, timeout=2).ok


class Relay:
    """Forwards `endpoint` to a port of loopback, until it is told to fail."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = set()
        self._mode = "up"
        self._lose_reply_to = None
        self._loses_events = False
        self.replies_lost = 0
        self.delay = 0  # Seconds, for each request.

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        """Drops all connections, and every new one."""
        self._mode = "cut"
        for connection in list(self._sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def go_silent(self):
        """Keeps connections open and passes nothing on, like a dead switch."""
        self._mode = "silent"

    def restore(self):
        self._mode = "up"

    def lose_replies(self, to):
        """Delivers the requests for which `to(bytes)` is true, and drops their replies."""
        self._lose_reply_to = to

    def lose_events(self):
        """Lets every watch fall silent, and passes all else on."""
        self._loses_events = True

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._port)) as server,
        ):
            other = {client: server, server: client}
            self._sockets.add(client)
            doomed = is_deaf = False
            with selectors.DefaultSelector() as selector:
                for end in other:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(end, selectors.EVENT_READ)
                while self._mode != "cut":
                    source = selector.select()[0][0].fileobj
                    if not (data := source.recv(1 << 16)):
                        break
                    if source is server and doomed:
                        self.replies_lost += 1
                        break
                    if source is client and self._lose_reply_to:
                        doomed = doomed or self._lose_reply_to(data)
                    if source is client and data.startswith(b"POST"):
                        time.sleep(self.delay)
                    is_deaf = is_deaf or (self._loses_events and b'"events"' in data)
                    if self._mode == "up" and not is_deaf:
                        other[source].sendall(data)
        self._sockets.discard(client)
