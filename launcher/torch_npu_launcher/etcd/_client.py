"""Adds to etcd3gw what it lacks: several endpoints, login, retries and deadlines."""

import contextlib
import json
import re
import secrets
import threading
import time
from collections.abc import Sequence

import requests
from etcd3gw import exceptions
from etcd3gw.client import Etcd3Client
from torch.distributed import DistNetworkError
from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from torch_npu_launcher.etcd._messages import Message, Reply
from torch_npu_launcher.etcd._settings import Endpoint, Settings
from torch_npu_watchdog.text import printable

_PAUSE = 0.1
_LONGEST_QUOTE = 300
# gRPC's invalid argument, not found, permission denied, failed precondition and unimplemented.
_FINAL_CODES = (3, 5, 7, 9, 12)
_NO_LEASE = "lease not found"
_STALE_LOGIN = re.compile("invalid auth token|revision of auth store is old|user name is empty")
_SERVER_ERRORS = (
    exceptions.InternalServerError,
    exceptions.ConnectionFailedError,
    exceptions.ConnectionTimeoutError,
)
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


class _Failure(Exception):
    """One request has failed. The next may not."""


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

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._preferred = 0
        self._token: str | None = None
        self._of_thread = threading.local()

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

    def grant(self, lease: int, seconds: int, deadline: float) -> None:
        """Creates the lease, unless it exists."""
        request = {"ID": str(lease), "TTL": seconds}
        self.call("lease/grant", request, deadline, harmless="lease already exists")

    def renew(self, lease: int, deadline: float) -> bool:
        """False if the lease has run out."""
        return int(self.call("lease/keepalive", {"ID": str(lease)}, deadline).get("TTL", 0)) > 0

    def revoke(self, lease: int, deadline: float) -> None:
        """Ends the lease, which deletes its keys."""
        self.call("lease/revoke", {"ID": str(lease)}, deadline, harmless=_NO_LEASE)

    def await_change(self, keys: Message, revision: int, seconds: float) -> None:
        """Sleeps until `keys` may have changed since `revision`, or for about `seconds`.

        It is only a hint: a watch on a member that has lost its cluster stays silent.
        """
        gateway = self._gateway(self.settings.endpoints[self._preferred])
        request = {"create_request": {**keys, "start_revision": str(revision + 1)}}
        started = time.monotonic()
        # etcd3gw's own watch has no timeout.
        with (
            contextlib.suppress(OSError),
            gateway.session.post(
                gateway.get_url("watch"),
                json=request,
                headers=self._headers(),
                allow_redirects=False,
                stream=True,
                timeout=seconds,
            ) as response,
        ):
            for line in response.iter_lines(chunk_size=None):
                if b'"events"' in line:
                    return
                if b'"canceled"' in line or time.monotonic() > started + seconds:
                    break
        time.sleep(max(0, started + min(seconds, 2 * _PAUSE) - time.monotonic()))

    def call(self, path: str, request: Message, deadline: float, harmless: str = "") -> Message:
        """Tries the endpoints in turn until one answers. An error with `harmless` in it is none."""
        endpoints = self.settings.endpoints
        failures: dict[Endpoint, _Failure] = {}
        started, index = time.monotonic(), self._preferred
        while True:
            gateway = self._gateway(endpoints[index])
            left = deadline - time.monotonic()
            gateway.timeout = min(self.settings.request_timeout, max(left, 1))
            try:
                return self._post_logged_in(gateway, path, request)
            except _Failure as failure:
                if harmless and harmless in str(failure):
                    return {}
                if isinstance(failure, _Refusal):
                    kind = LeaseExpiredError if _NO_LEASE in str(failure) else EtcdError
                    raise kind(f"etcd at {endpoints[index]} refuses: {failure}") from None
                failures[endpoints[index]] = failure
            self._preferred = index = (index + 1) % len(endpoints)
            causes = "; ".join(f"{endpoint}: {failure}" for endpoint, failure in failures.items())
            if sum(isinstance(each, _Unusable) for each in failures.values()) == len(endpoints):
                raise EtcdError(f"Cannot use etcd. {causes}")
            if (now := time.monotonic()) >= deadline:
                raise OutageError(f"Could not reach etcd for {now - started:.0f} s. {causes}")
            if len(failures) == len(endpoints):
                time.sleep(_PAUSE)

    def _post_logged_in(self, gateway: Etcd3Client, path: str, request: Message) -> Message:
        user = self.settings.user
        if user and self._token is None:
            login = {"name": user, "password": self.settings.password}
            try:
                self._token = str(_post(gateway, "auth/authenticate", login, {}).get("token"))
            except _Refusal as refusal:
                password = self.settings.password or ""
                hint = "" if password == password.strip() else " (spaces in password_file count)"
                raise _Refusal(f"no login as {user!r}: {refusal}{hint}") from None
        try:
            return _post(gateway, path, request, self._headers())
        except _Failure as failure:
            if not _STALE_LOGIN.search(str(failure)):
                raise
            if not user:
                raise _Refusal("it needs a login, so give user and password_file") from None
            self._token = None
            raise _Failure(str(failure)) from None

    def _headers(self) -> dict[str, str]:
        return {"Authorization": token} if (token := self._token) else {}

    def _gateway(self, endpoint: Endpoint) -> Etcd3Client:
        gateways: dict[Endpoint, Etcd3Client] = vars(self._of_thread).setdefault("gateways", {})
        if endpoint not in gateways:
            gateway = Etcd3Client(endpoint.host, endpoint.port, endpoint.protocol, api_path="/v3/")
            # Or a proxy meant for downloads gets the login, and REQUESTS_CA_BUNDLE beats ca_cert.
            gateway.session.trust_env = False
            gateway.session.verify = self.settings.ca_cert or True
            if certificate := self.settings.ssl_cert:
                gateway.session.cert = (certificate, self.settings.ssl_cert_key or certificate)
            gateways[endpoint] = gateway
        return gateways[endpoint]


def _post(gateway: Etcd3Client, path: str, request: Message, headers: dict[str, str]) -> Message:
    url = gateway.get_url(path)
    try:
        reply = gateway.post(url, json=request, headers=headers, allow_redirects=False)
    except exceptions.Etcd3Exception as error:
        if isinstance(error.__context__, requests.RequestException):
            raise _network_failure(gateway, error.__context__) from None
        # A load balancer in front of a member that is down answers so.
        passing = isinstance(error, _SERVER_ERRORS) or "Bad Gateway" in error.args
        raise _failure_in(error.detail_text or "", passing) from None
    except requests.JSONDecodeError:
        raise _Failure("its reply is not etcd's") from None
    except OSError as error:
        raise _network_failure(gateway, error) from None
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


def _network_failure(gateway: Etcd3Client, error: OSError) -> _Failure:
    text = str(error)
    for sign, meaning in _TLS_FAULTS.items():
        if re.search(sign, text):
            detail = re.search(r"\[SSL: \w+\] (.*?) \(_ssl", text)
            return _Unusable(f"{meaning}: {detail[1]}" if detail else meaning)
    if isinstance(error, requests.Timeout):
        return _Failure("no reply in time")
    if re.search("Connection aborted|SSLEOFError|SSLZeroReturnError", text):
        # etcd also hangs up without a word on a client that has the wrong protocol.
        other = "http" if gateway.protocol == "https" else "https"
        return _Failure(f"it closed the connection (is it down, or does it expect {other}?)")
    cause = re.search(r"\[Errno -?\d+\] ([\w ]+)", text)
    return _Failure(cause[1] if cause else _quoted(text))


def _quoted(text: str) -> str:
    return printable(text[:_LONGEST_QUOTE].strip())
