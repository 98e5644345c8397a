"""What users say about their etcd, checked before anything connects."""

import math
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

_FILES = ("ca_cert", "ssl_cert", "ssl_cert_key")
CONNECTION_OPTIONS = ("protocol", *_FILES, "user", "password_file", "ttl", "connect_timeout")
_MAX_PASSWORD = 4096
_RENEWALS_PER_SECOND = 25  # Of all nodes of a run, as far as `ttl` allows.
_YEAR = 365 * 24 * 3600
_USE_A_FILE = (
    "etcd's password must not be on a command line, where process lists and logs show it. "
    "Put it in a file, and give the options user=NAME,password_file=PATH."
)


class Endpoint(NamedTuple):
    """The address of one member of etcd."""

    protocol: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.protocol}://{host}:{self.port}"


@dataclass(frozen=True)
class Settings:
    """How to reach etcd, and the times that follow from `ttl` and `nodes`, in seconds."""

    endpoints: tuple[Endpoint, ...]
    ca_cert: str | None
    ssl_cert: str | None
    ssl_cert_key: str | None
    user: str | None
    password: str | None = field(repr=False)
    ttl: float
    connect_timeout: float
    nodes: int  # The most that the run may have.

    @property
    def renewal_interval(self) -> float:
        """The time between two renewals of a lease. The nodes of a large run take turns."""
        shared = math.floor(min(self.nodes / _RENEWALS_PER_SECOND, self.ttl * 4 / 3))
        return max(min(max(self.ttl / 10, 0.5), 2), shared)

    @property
    def retry_pause(self) -> float:
        """The time before a request that has failed everywhere is sent again."""
        return min(max(self.renewal_interval / 20, 0.1), 1)

    @property
    def request_timeout(self) -> float:
        """How long one endpoint has to answer, unless etcd is known to be slow."""
        return min(max(self.ttl / 5, 2), 4)

    @property
    def cut_off_after(self) -> float:
        """An outage of `ttl` may begin just before a renewal, and end with a request in the air."""
        return self.renewal_interval + self.ttl + self.request_timeout

    @property
    def lease_seconds(self) -> int:
        """What etcd is asked for. It leaves a node that is cut off the time to stop its workers."""
        return math.ceil(self.cut_off_after + 1.5 * self.request_timeout)


def known_options(given: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    """The options under their usual spellings. Raises ValueError for an unknown one."""
    options = {name.strip().lower().replace("-", "_"): value for name, value in given.items()}
    if "password" in options or ":" in str(options.get("user", "")):
        raise ValueError(_USE_A_FILE)
    if unknown := sorted(options.keys() - set(known)):
        raise ValueError(f"etcd-v3 has no option {unknown[0]!r}. It has {', '.join(known)}.")
    return {name: value for name, value in options.items() if value is not None}


def seconds(options: Mapping[str, Any], name: str, default: float, least: float = 0) -> float:
    """The option `name` as a time. Raises ValueError if it is out of range."""
    given = options.get(name, default)
    try:
        value = float(given)
    except (TypeError, ValueError):
        value = math.nan
    if not least <= value <= _YEAR:
        raise ValueError(
            f"etcd-v3: {name} must be a number of seconds from {least} to {_YEAR}, not {given!r}"
        )
    return value


def flag(options: Mapping[str, Any], name: str, default: bool) -> bool:
    """The option `name` as a switch. Raises ValueError if it is none."""
    given = str(options.get(name, default)).strip().lower()
    if given not in ("true", "1", "false", "0"):
        raise ValueError(f"etcd-v3: {name} must be true or false, not {options[name]!r}")
    return given in ("true", "1")


def parse_settings(endpoints: str, options: Mapping[str, Any], nodes: int = 1) -> Settings:
    """Checks the endpoints and options, and reads the password's file."""
    files = {name: _file(options, name) for name in _FILES}
    protocol = str(options.get("protocol", "https" if any(files.values()) else "http")).lower()
    parsed = _endpoints(endpoints, protocol)
    if any(files.values()) and any(endpoint.protocol == "http" for endpoint in parsed):
        raise ValueError("etcd-v3: a certificate is given, so every endpoint must use https")
    _check_certificates(**files)
    if ("user" in options) != ("password_file" in options):
        raise ValueError("etcd-v3: a login needs both user and password_file")
    password_file = _file(options, "password_file")
    ttl = seconds(options, "ttl", 30, least=1)
    return Settings(
        endpoints=parsed,
        user=str(options["user"]) if password_file else None,
        password=_password(password_file) if password_file else None,
        ttl=ttl,
        connect_timeout=seconds(options, "connect_timeout", ttl),
        nodes=nodes,
        **files,
    )


def _endpoints(text: str, protocol: str) -> tuple[Endpoint, ...]:
    if "@" in text:
        raise ValueError(_USE_A_FILE)
    if not (words := text.replace(",", " ").split()):
        raise ValueError("etcd-v3 needs etcd's address: --rdzv-endpoint=HOST:PORT[,HOST:PORT...]")
    return tuple(dict.fromkeys(_endpoint(word, protocol) for word in words))


def _endpoint(word: str, protocol: str) -> Endpoint:
    expected = f"etcd-v3: the endpoint {word!r} is not [http://|https://]HOST[:PORT]"
    try:
        url = urlsplit(word if "://" in word else f"//{word}")
        port = 2379 if url.port is None else url.port
    except ValueError as error:
        raise ValueError(f"{expected}: {error}") from None
    if not url.hostname or not port or url.path.strip("/") or url.query or url.fragment:
        raise ValueError(expected)
    if (protocol := url.scheme or protocol) not in ("http", "https"):
        raise ValueError(f"etcd-v3: the protocol must be http or https, not {protocol!r}")
    return Endpoint(protocol, url.hostname, port)


def _file(options: Mapping[str, Any], name: str) -> str | None:
    if name not in options:
        return None
    # No shell expands the ~ in `--rdzv-conf=ca_cert=~/ca.pem`.
    path = Path(options[name]).expanduser().absolute()
    if not path.is_file():
        # It may be the password itself.
        shown = "" if name == "password_file" else f": {path}"
        raise ValueError(f"etcd-v3: {name} does not name a file{shown}")
    return str(path)


def _password(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_PASSWORD + 1)
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"etcd-v3: cannot read password_file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"etcd-v3: password_file {path} is not UTF-8 text") from None
    # Spaces beside other characters may be part of a password.
    lines = [line for line in re.split("[\r\n]", text) if line.strip()]
    if len(lines) != 1 or "\0" in text or len(content) > _MAX_PASSWORD:
        raise ValueError(
            f"etcd-v3: password_file {path} must hold one line of at most {_MAX_PASSWORD} bytes"
        )
    return lines[0]


def _check_certificates(
    ca_cert: str | None, ssl_cert: str | None, ssl_cert_key: str | None
) -> None:
    if ssl_cert_key and not ssl_cert:
        raise ValueError("etcd-v3: ssl_cert_key needs ssl_cert")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca_cert:
            context.load_verify_locations(ca_cert)
    except OSError as error:
        raise ValueError(f"etcd-v3: ca_cert {ca_cert} is no PEM certificate: {error}") from None
    try:
        if ssl_cert:
            # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(ssl_cert, ssl_cert_key, password="")
    except OSError as error:
        raise ValueError(
            f"etcd-v3: ssl_cert {ssl_cert} and ssl_cert_key {ssl_cert_key} are not a PEM "
            f"certificate and its unencrypted key: {error}"
        ) from None
