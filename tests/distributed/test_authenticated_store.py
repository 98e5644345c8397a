"""The store that signs its values, over each of PyTorch's."""

import hmac
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch._C._distributed_c10d import FileStore, HashStore, PrefixStore, TCPStore
from torch.distributed import DistStoreError

from torch_npu._C._distributed_c10d import AuthenticatedStore

MOMENT = timedelta(milliseconds=20)


@pytest.fixture(params=["tcp", "file", "hash"])
def raw(request, tmp_path):
    if request.param == "tcp":
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        return TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
    return FileStore(str(tmp_path / "store"), 1) if request.param == "file" else HashStore()


@pytest.mark.parametrize("secret", ["s", "密码\udcff", b"\0" * 63 + b"\xff", "x" * 65, "y" * 200])
def test_the_signature_is_the_hmac_of_the_full_key_and_the_value(secret):
    raw, draw = HashStore(), random.Random(0)
    store = AuthenticatedStore(PrefixStore("b", PrefixStore("a", raw)), secret)
    key = secret if isinstance(secret, bytes) else secret.encode(errors="surrogateescape")
    for size in [*range(130), 100_000]:
        store.set("key", value := draw.randbytes(size))
        signature, text = raw.get("a/b/key")[:40], raw.get("a/b/key")[40:]
        assert text[16:] == value == store.get("key")
        assert signature.decode() == hmac.new(key, b"7:a/b/key" + text, "sha1").hexdigest()


def test_what_was_not_signed_for_this_key_is_absent(raw):
    def signed(prefix, key, secret="secret"):
        AuthenticatedStore(PrefixStore(prefix, raw), secret).set(key, "7")
        return raw.get(f"{prefix}/{key}")

    store = AuthenticatedStore(PrefixStore("job", raw), "secret")
    right = signed("job", "key")
    forgeries = [b"", b"7", b"(absent)", right[:-1], right + b"0", signed("job", "key", "guess")]
    forgeries += [signed("job", "other"), signed("another job", "key")]
    forgeries += [right[:i] + bytes([right[i] ^ 1]) + right[i + 1 :] for i in range(len(right))]
    for forgery in forgeries:
        raw.set("job/key", forgery)
        assert not store.check(["key"])
        assert store.compare_set("key", "", "mine") == b"mine" == store.get("key")
        raw.set("job/key", forgery)
        assert store.add("key", 2) == 2
    raw.set("job/key", right)
    assert store.get("key") == b"7"


def test_it_answers_as_the_store_beneath_it_would(raw):
    plain, store, draw = HashStore(), AuthenticatedStore(raw, "secret"), random.Random(0)
    for _ in range(400):
        key, a, b = draw.choice("kl"), draw.choice("123"), draw.choice("123")
        calls = [("set", key, a), ("compare_set", key, a, b), ("compare_set", key, "", b)]
        calls += [("add", key, int(a) - 2), ("append", key, a), ("check", ["k", "l"])]
        name, *arguments = draw.choice([*calls, ("delete_key", key)])
        if name == "delete_key" and not plain.check([key]):
            continue  # PyTorch's stores differ in what they return.
        assert getattr(store, name)(*arguments) == getattr(plain, name)(*arguments)
        if plain.check([key]):
            assert store.multi_get([key]) == [plain.get(key)]


def test_no_concurrent_addition_is_lost(raw):
    def count(store):
        return [store.add("counter", 1) for _ in range(25)]

    store = AuthenticatedStore(raw, "secret")
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(count, [store.clone() for _ in range(4)])
    assert sorted(each for some in sums for each in some) == list(range(1, 101))


def test_a_wait_outlasts_a_forgery_and_its_timeout_names_the_variable(raw):
    store = AuthenticatedStore(raw, "secret")
    with pytest.raises(DistStoreError, match=r"waiting for 'key' in the store\.$"):
        store.wait(["key"], MOMENT)
    AuthenticatedStore(raw, "guess").set("key", "forged")
    with pytest.raises(DistStoreError, match="TORCH_NPU_JOB_SECRET"):
        store.wait(["key"], MOMENT)
    (writer := threading.Timer(0.05, store.set, ["key", "true"])).start()
    assert store.get("key") == b"true"
    writer.join()


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="empty"):
        AuthenticatedStore(HashStore(), "")
    (store := AuthenticatedStore(HashStore(), "secret")).set("text", "1 apple")
    with pytest.raises(DistStoreError, match="no number"):
        store.add("text", 1)
