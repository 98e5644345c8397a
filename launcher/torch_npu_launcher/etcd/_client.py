"""Requests to etcd's JSON gateway, with several endpoints, login, retries and deadlines."""

import itertools
import json
import re
import secrets
import time
from collections.abc import Sequence

import certifi
import urllib3
from torch.distributed import DistNetworkError
from torch.distributed.elastic.rendezvous import RendezvousConnectionError
from urllib3 import BaseHTTPResponse, HTTPConnectionPool, HTTPSConnectionPool

from torch_npu_launcher.etcd._messages import Message, Reply
from torch_npu_launcher.etcd._settings import Endpoint, Settings
from torch_npu_launcher.util._errors import StoreFullError
from torch_npu_watchdog.text import printable

_IDLE_CONNECTIONS = 3
_LONGEST_QUOTE = 300
# gRPC's invalid argument, not found, permission denied, failed precondition, out of range and
# unimplemented.
_FINAL_CODES = (3, 5, 7, 9, 11, 12)
_NO_SPACE = "database space exceeded"
_MAKE_ROOM = (
    "It takes no writes until you make room with `etcdctl compact`, `etcdctl defrag` and "
    "`etcdctl alarm disarm`. Its option --auto-compaction-retention=1h keeps it from filling."
)
_NO_LEASE = "lease not found"
_STALE_LOGIN = re.compile("invalid auth token|revision of auth store is old|user name is empty")
# A load balancer in front of a member that is down answers so.
_PASSING_STATUSES = (408, 500, 502, 503, 504)
_TLS_FAULTS = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted (check ca_cert and the host name)",
    r"ALERT_(BAD_CERT|CERTIFICATE|UNKNOWN_CA|HANDSHAKE)": (
        "it does not accept this client's certificate (check ssl_cert and ssl_cert_key)"
    ),
    "WRONG_VERSION_NUMBER": "it does not speak TLS",
}


class EtcdError(RendezvousConnectionError, DistNetworkError):
    """etcd cannot be reached, or refuses."""


class OutageError(EtcdError):
    """etcd has not answered in time. It may yet."""


class LeaseExpiredError(EtcdError):
    """A lease has run out, or has been revoked."""


class EtcdFullError(EtcdError, StoreFullError):
    """etcd's database has reached its quota. Reads and renewals still work."""


class _Failure(Exception):
    """One request has failed. The next may not."""


class _Timeout(_Failure):
    """The endpoint may be gone, or only slow."""


class _Unusable(_Failure):
    """This endpoint is not one that these settings can use."""


class _Refusal(_Failure):
    """etcd says no, and all its members would."""


def new_lease_id() -> int:
    """Chosen here and not by etcd, so that a grant can be sent twice."""
    return secrets.randbits(62) + 1


class Client:
    """Any thread may use it. Deadlines are times of `time.monotonic()`.

    A request whose reply is lost is sent again, so it must be harmless to apply twice.
    """

    def __init__(self, settings: Settings, spread: bool = False) -> None:
        """With `spread` it begins at a random endpoint, and otherwise at the first."""
        self.settings = settings
        self._preferred = secrets.randbelow(len(settings.endpoints)) if spread else 0
        self._token: str | None = None
        self._latency = 0.0  # Of the latest reply.
        self._idle: dict[Endpoint, list[HTTPConnectionPool]] = {
            endpoint: [] for endpoint in settings.endpoints
        }

    @property
    def endpoint(self) -> Endpoint:
        """The one that the next request goes to."""
        return self.settings.endpoints[self._preferred]

    def transact(
        self,
        deadline: float,
        then: Sequence[Message],
        when: Sequence[Message] = (),
        otherwise: Sequence[Message] = (),
    ) -> Reply:
        """Applies `then` if all of `when` hold, and else `otherwise`, atomically."""
        request = {"compare": list(when), "success": list(then), "failure": list(otherwise)}
        return Reply.parse(self.call("kv/txn", request, deadline))

    def read(self, keys: Message, deadline: float, patience: float = 0, **options: int) -> Reply:
        """Needs a quorum. Unlike a transaction, it also works when etcd is full."""
        reply = self.call("kv/range", {**keys, **options}, deadline, patience=patience)
        return Reply.parse({"header": reply["header"], "responses": [{"response_range": reply}]})

    def grant(self, lease: int, seconds: int, deadline: float) -> None:
        """Creates the lease, unless it exists."""
        request = {"ID": str(lease), "TTL": seconds}
        self.call("lease/grant", request, deadline, harmless="lease already exists")

    def renew(self, lease: int, deadline: float, patience: float = 0) -> bool:
        """False if the lease has run out."""
        reply = self.call("lease/keepalive", {"ID": str(lease)}, deadline, patience=patience)
        return int(reply.get("TTL", 0)) > 0

    def revoke(self, lease: int, deadline: float) -> None:
        """Ends the lease, which deletes its keys."""
        self.call("lease/revoke", {"ID": str(lease)}, deadline, harmless=_NO_LEASE)

    def stream(self, path: str, messages: Sequence[Message]) -> BaseHTTPResponse:
        """Opens a stream on a connection of its own. It tries once, and raises as urllib3 does."""
        with self._connect(self.endpoint) as gateway:
            body = "".join(map(json.dumps, messages))
            return _send(gateway, path, body, self._headers(), self._timeout(), is_stream=True)

    def pass_over(self, endpoint: Endpoint) -> None:
        """Turns to the next endpoint, if that one is still in use."""
        self._fail_over(self.settings.endpoints.index(endpoint))

    def call(
        self, path: str, request: Message, deadline: float, harmless: str = "", patience: float = 0
    ) -> Message:
        """Tries the endpoints in turn until one answers, and each at least once.

        An error with `harmless` in it is none. With `patience`, each try may take that long.
        """
        endpoints = self.settings.endpoints
        failures: dict[Endpoint, _Failure] = {}
        started, index, timeout = time.monotonic(), self._preferred, self._timeout()
        for tries in itertools.count(1):
            endpoint, left = endpoints[index], deadline - time.monotonic()
            try:
                return self._try(endpoint, path, request, patience or min(timeout, max(left, 1)))
            except _Failure as failure:
                if harmless and harmless in str(failure):
                    return {}
                if _NO_SPACE in str(failure):
                    raise EtcdFullError(f"etcd at {endpoint} is full. {_MAKE_ROOM}") from None
                if isinstance(failure, _Refusal):
                    kind = LeaseExpiredError if _NO_LEASE in str(failure) else EtcdError
                    raise kind(f"etcd at {endpoint} refuses: {failure}") from None
                failures[endpoint] = failure
            index = self._fail_over(index)
            if tries < len(endpoints):
                continue
            causes = "; ".join(f"{endpoint}: {failure}" for endpoint, failure in failures.items())
            if all(isinstance(each, _Unusable) for each in failures.values()):
                raise EtcdError(f"Cannot use etcd. {causes}")
            if time.monotonic() >= deadline:
                break
            if all(isinstance(each, _Timeout) for each in failures.values()):
                timeout = self._timeout(timeout)
            time.sleep(self.settings.retry_pause)
        raise OutageError(f"Could not reach etcd for {time.monotonic() - started:.0f} s. {causes}")

    def _timeout(self, too_short: float = 0) -> float:
        """A slow etcd gets longer, or it would only ever work on requests that were given up."""
        stretched = min(2 * max(self._latency, too_short), self.settings.ttl / 2)
        return max(self.settings.request_timeout, stretched)

    def _fail_over(self, index: int) -> int:
        following = (index + 1) % len(self.settings.endpoints)
        self._idle[self.settings.endpoints[index]] = []  # What broke one connection broke all.
        if self._preferred == index:
            self._preferred = following
        return following

    def _try(self, endpoint: Endpoint, path: str, request: Message, timeout: float) -> Message:
        try:
            gateway = self._idle[endpoint].pop()
        except IndexError:
            gateway = self._connect(endpoint)
        sent = time.monotonic()
        try:
            reply = self._post_logged_in(gateway, path, request, timeout)
        except _Failure:
            gateway.close()
            raise
        self._latency = time.monotonic() - sent
        if len(self._idle[endpoint]) < _IDLE_CONNECTIONS:
            self._idle[endpoint].append(gateway)
        return reply

    def _post_logged_in(
        self, gateway: HTTPConnectionPool, path: str, request: Message, timeout: float
    ) -> Message:
        user = self.settings.user
        if user and self._token is None:
            login = {"name": user, "password": self.settings.password}
            try:
                reply = _post(gateway, "auth/authenticate", login, {}, timeout)
                self._token = str(reply.get("token"))
            except _Refusal as refusal:
                password = self.settings.password or ""
                hint = "" if password == password.strip() else " (spaces in password_file count)"
                raise _Refusal(f"no login as {user!r}: {refusal}{hint}") from None
        try:
            return _post(gateway, path, request, self._headers(), timeout)
        except _Failure as failure:
            if not _STALE_LOGIN.search(str(failure)):
                raise
            if not user:
                raise _Refusal("it needs a login, so give user and password_file") from None
            self._token = None
            raise _Failure(str(failure)) from None

    def _headers(self) -> dict[str, str]:
        # So a member that has lost its cluster refuses renewals and ends its watches.
        headers = {"Grpc-Metadata-Hasleader": "true"}
        return {**headers, "Authorization": token} if (token := self._token) else headers

    def _connect(self, endpoint: Endpoint) -> HTTPConnectionPool:
        """A pool of one connection, which no variable of the environment can redirect."""
        if endpoint.protocol == "http":
            return HTTPConnectionPool(endpoint.host, endpoint.port)
        return HTTPSConnectionPool(
            endpoint.host,
            endpoint.port,
            ca_certs=self.settings.ca_cert or certifi.where(),
            cert_file=self.settings.ssl_cert,
            key_file=self.settings.ssl_cert_key,
        )


def _send(
    gateway: HTTPConnectionPool,
    path: str,
    body: str,
    headers: dict[str, str],
    timeout: float,
    is_stream: bool = False,
) -> BaseHTTPResponse:
    return gateway.urlopen(
        "POST",
        f"/v3/{path}",
        body.encode(),
        # Without Accept, etcd takes the name in its own certificate for the user's.
        {"Accept": "application/json", "Content-Type": "application/json", **headers},
        retries=False,
        redirect=False,
        timeout=timeout,
        preload_content=not is_stream,
    )


def _post(
    gateway: HTTPConnectionPool,
    path: str,
    request: Message,
    headers: dict[str, str],
    timeout: float,
) -> Message:
    try:
        response = _send(gateway, path, json.dumps(request), headers, timeout)
    except (OSError, urllib3.exceptions.HTTPError) as error:
        raise _network_failure(gateway, error) from None
    if response.status != 200:
        passing = response.status in _PASSING_STATUSES
        raise _failure_in(response.data.decode(errors="replace"), passing)
    try:
        reply = json.loads(response.data)
    except (ValueError, RecursionError):
        raise _Failure("its reply is not etcd's") from None
    # Renewals are a stream, whose messages and errors come wrapped.
    content = reply.get("result", reply) if isinstance(reply, dict) else None
    if not isinstance(content, dict) or "header" not in content:
        raise _failure_in(json.dumps(reply), passing=False)
    return content


def _failure_in(body: str, passing: bool) -> _Failure:
    try:
        error = json.loads(body)
        if isinstance(error.get("error"), dict):
            error = error["error"]
        is_final = error.get("grpc_code", error.get("code")) in _FINAL_CODES
        return (_Refusal if is_final else _Failure)(_quoted(error["message"]))
    except (ValueError, AttributeError, KeyError, TypeError):
        text = f"not a reply of the v3 API of etcd 3.4 or later: {body[:_LONGEST_QUOTE].strip()!r}"
        return _Failure(text) if passing else _Unusable(text)


def _network_failure(gateway: HTTPConnectionPool, error: Exception) -> _Failure:
    text = repr(error)
    for sign, meaning in _TLS_FAULTS.items():
        if re.search(sign, text):
            detail = re.search(r"\[SSL: \w+\] (.*?) \(_ssl", text)
            return _Unusable(f"{meaning}: {detail[1]}" if detail else meaning)
    # For urllib3, a refused connection is a kind of timeout.
    if isinstance(error, urllib3.exceptions.TimeoutError) and "[Errno" not in text:
        return _Timeout("no reply in time")
    if re.search("Connection aborted|SSLEOFError|SSLZeroReturnError", text):
        # etcd also hangs up without a word on a client that has the wrong protocol.
        other = "http" if gateway.scheme == "https" else "https"
        return _Failure(f"it closed the connection (is it down, or does it expect {other}?)")
    cause = re.search(r"\[Errno -?\d+\] ([\w ]+)", text)
    return _Failure(cause[1] if cause else _quoted(text))


def _quoted(text: str) -> str:
    return printable(text[:_LONGEST_QUOTE].strip())
