"""Settings, failover, TLS and login."""

import base64
import contextlib
import socket
import subprocess
import traceback

import pytest
from programs import eventually, free_port
from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from launcher.etcd.nodes import handler
from launcher.etcd.server import Etcd, new_run_id
from torch_npu_launcher.etcd import EtcdStore
from torch_npu_launcher.etcd._settings import parse_settings

PASSWORD = " s3cret, ü=:@ "
# A refusal must not wait for this.
FOR_EVER = {"connect_timeout": 10_000}


def refusal(kind, endpoint, **options):
    with pytest.raises(kind) as caught:
        handler(endpoint, new_run_id(), **options).next_rendezvous()
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def test_endpoints_as_people_type_them():
    settings = parse_settings(" A:1, HTTPS://b/ [::1]:3,,a:1\r\n", {"protocol": "HTTP"})
    assert list(map(str, settings.endpoints)) == ["http://a:1", "https://b:2379", "http://[::1]:3"]


@pytest.mark.parametrize("ttl", [1, 2.5, 10, 30, 600])
def test_the_lease_outlasts_an_outage_of_ttl_and_the_time_to_stop(ttl):
    settings = parse_settings("a", {"ttl": str(ttl)})
    assert ttl + settings.renewal_interval < settings.cut_off_after <= settings.lease_seconds - 3


@pytest.mark.parametrize(
    ("endpoint", "options", "message"),
    [
        ("", {}, "needs etcd's address"),
        ("a:port", {}, "'a:port' is not"),
        ("a:0", {}, "'a:0' is not"),
        ("a:1/v3", {}, "'a:1/v3' is not"),
        ("grpc://a", {}, "http or https"),
        ("me:s3cret@a", {}, "password_file"),
        ("a", {"Password": "s3cret"}, "password_file"),
        ("a", {"user": "me:s3cret"}, "password_file"),
        ("a", {"user": "me", "password_file": "s3cret"}, "does not name a file"),
        ("a", {"user": "me"}, "both user and password_file"),
        ("a", {"user": "me", "password_file": __file__}, "one line"),
        ("a", {"ca_cert": "/absent.pem"}, "ca_cert does not name a file: /absent.pem"),
        ("a", {"ca_cert": __file__}, "no PEM certificate"),
        ("a", {"ssl_cert": __file__}, "not a PEM certificate"),
        ("a", {"ssl_cert_key": __file__}, "needs ssl_cert"),
        ("http://a", {"ca_cert": __file__}, "must use https"),
        ("a", {"ttl": "30s"}, "ttl must be a number"),
        ("a", {"ttl": "0"}, "ttl must be a number"),
        ("a", {"join_timeout": "nan"}, "join_timeout must be a number"),
        ("a", {"compact": "often"}, "compact must be true or false"),
        ("a", {"tll": "3"}, "no option 'tll'"),
        ("a", {"run_id": "none"}, "--rdzv-id"),
        ("a", {"run_id": " "}, "--rdzv-id"),
    ],
)
def test_bad_settings_are_refused_before_anything_connects(endpoint, options, message):
    with pytest.raises(ValueError) as caught:
        handler(endpoint, **options)
    assert message in str(caught.value) and "s3cret" not in str(caught.value)


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\n{}\n  \n", "\ufeff{}\r\n\r\n"])
def test_a_password_file_as_editors_save_it(tmp_path, form):
    (path := tmp_path / "password").write_bytes(form.format(PASSWORD).encode())
    settings = parse_settings("a", {"user": "me", "password_file": path})
    assert settings.password == PASSWORD and "s3cret" not in repr(settings)


def test_dead_and_silent_endpoints_are_named_or_passed_over(etcd):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        dead = [f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, silent)]
        message = refusal(RendezvousConnectionError, ",".join(dead), connect_timeout=1)
        assert f"{dead[0]}: Connection refused" in message
        assert f"{dead[1]}: no reply in time" in message
        node = handler(",".join([*dead, etcd.endpoint]), new_run_id(), ttl=10, **FOR_EVER)
        assert node.next_rendezvous().world_size == 1
        node.shutdown()


def test_a_proxy_in_the_environment_is_not_used(etcd, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "elsewhere")
    assert EtcdStore(etcd.endpoint, new_run_id()).add("n", 2) == 2


def test_ids_that_contain_each_other_stay_apart(etcd):
    nodes = [handler(etcd.endpoint, name) for name in ("a", "a/run", "a%2Frun", "任务 1")]
    assert [node.next_rendezvous().world_size for node in nodes] == [1] * 4
    assert [node.shutdown() for node in nodes] == [True] * 4


def test_a_server_without_tls_login_or_gateway_is_reported(etcd, tmp_path):
    error = RendezvousConnectionError
    assert "expect http?" in refusal(error, f"https://{etcd.endpoint}", connect_timeout=0)
    (path := tmp_path / "password").write_text(PASSWORD)
    message = refusal(error, etcd.endpoint, user="me", password_file=path, **FOR_EVER)
    assert "authentication is not enabled" in message
    peer_url = etcd.post("cluster/member/list", {})["members"][0]["peerURLs"][0]
    assert "not a reply of the v3 API" in refusal(error, peer_url, **FOR_EVER)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """An etcd that wants a client certificate and a login, and the options that it accepts."""
    folder = tmp_path_factory.mktemp("tls")

    def issue(name, subject, *more):
        command = f"openssl req -x509 -nodes -days 2 -keyout {name}.key -out {name}.pem"
        command += f" -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj {subject}"
        subprocess.run([*command.split(), *more], cwd=folder, check=True, capture_output=True)

    issue("ca", "/CN=ca", "-addext", "keyUsage=keyCertSign")
    issue("stranger", "/O=stranger")
    leaf = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    issue("server", "/O=etcd", *leaf, "-addext", "subjectAltName=IP:127.0.0.1")
    issue("client", "/O=jobs", *leaf)
    issue("named", "/CN=jobs", *leaf)
    (folder / "password").write_text(PASSWORD + "\n")
    (folder / "wrong").write_text("s3cret too")
    (folder / "spaced").write_text(PASSWORD + " ")

    with Etcd(tls=folder, flags=["--bcrypt-cost=4"]) as server:
        for name in ("root", "jobs"):
            server.post("auth/user/add", {"name": name, "password": PASSWORD})
            server.post("auth/role/add", {"name": name})
            server.post("auth/user/grant", {"user": name, "role": name})
        key, end = (base64.b64encode(text).decode() for text in (b"/torch_npu/", b"/torch_npu0"))
        permission = {"permType": "READWRITE", "key": key, "range_end": end}
        server.post("auth/role/grant", {"name": "jobs", "perm": permission})
        server.post("auth/enable", {})
        files = {"ca_cert": "ca.pem", "ssl_cert": "client.pem", "ssl_cert_key": "client.key"}
        options = {name: folder / file for name, file in files.items()}
        yield server, {**options, "user": "jobs", "password_file": folder / "password"}


def test_a_run_over_tls_with_a_login_that_etcd_forgets(secure, caplog, monkeypatch):
    server, options = secure
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(options["ca_cert"].with_name("stranger.pem")))
    caplog.set_level("DEBUG")
    node = handler(server.endpoint, new_run_id(), **options)
    store = node.next_rendezvous().store
    # Setting a password ends that user's sessions.
    server.log_in("root", PASSWORD)
    server.post("auth/user/changepw", {"name": "jobs", "password": PASSWORD})
    assert store.add("n", 1) == 1
    node.next_rendezvous()
    node.finish(True, "done")
    eventually(lambda: not server.keys("/nodes/"))
    assert node.generation == 2 and "s3cret" not in caplog.text
    with contextlib.closing(EtcdStore(server.endpoint, "/torch_npu/own", **options)) as store:
        assert store.add("n", 1) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ca_cert": "stranger.pem"}, "its certificate is not trusted"),
        ({"ca_cert": None}, "its certificate is not trusted"),
        ({"ssl_cert": None, "ssl_cert_key": None}, "does not accept this client's certificate"),
        ({"ssl_cert": "stranger.pem", "ssl_cert_key": "stranger.key"}, "does not accept this"),
        ({"ssl_cert": "named.pem", "ssl_cert_key": "named.key"}, "CommonName"),
        ({"password_file": "wrong"}, "no login as 'jobs': etcdserver: authentication failed"),
        ({"password_file": "spaced"}, "spaces in password_file count"),
        ({"user": None, "password_file": None}, "needs a login"),
    ],
)
def test_a_wrong_certificate_or_login_is_refused_at_once(secure, changes, message):
    server, options = secure
    changes = {key: file and options["ca_cert"].with_name(file) for key, file in changes.items()}
    options = {**options, **changes, **FOR_EVER}
    assert message in refusal(RendezvousConnectionError, server.endpoint, **options)


def test_a_wrong_host_name_prefix_or_protocol_is_named(secure):
    server, options = secure
    error, port = RendezvousConnectionError, server.ports[0]
    assert "Hostname mismatch" in refusal(error, f"localhost:{port}", **options, **FOR_EVER)
    message = refusal(error, server.endpoint, key_prefix="/other", **options, **FOR_EVER)
    assert "permission denied" in message
    assert "expect https?" in refusal(error, server.endpoint, connect_timeout=0)
