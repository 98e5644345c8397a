"""EtcdStore, on a real etcd."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from programs import Program, eventually, quiet_period

from benchmarks.distributed import light_ranks
from launcher.etcd.server import Relay, new_run_id
from torch_npu_launcher.etcd import EtcdStore
from torch_npu_watchdog.rank.signed_store import SignedStore


@pytest.mark.parametrize("from_cpp", [False, True])
def test_it_answers_as_tcpstore_does(etcd, from_cpp):
    ours = EtcdStore(etcd.endpoint, new_run_id())
    stores = [ours, dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)]
    if from_cpp:
        stores = [dist.PrefixStore("outer", store) for store in stores]
    chance = random.Random(0)
    keys, values = ["a", "a/b", "", "größe/../%"], ["", "x", "ü", "12"]
    for _ in range(150):
        key, value, other = chance.choice(keys), chance.choice(values), chance.choice(values)
        name, *arguments = chance.choice(
            [
                ("set", key, value),
                ("append", key, value),
                ("compare_set", key, value, other),
                ("delete_key", key),
                ("check", chance.sample(keys, 2)),
                ("add", "counter", chance.randint(-3, 3)),
                ("multi_set", chance.sample(keys, 2), [value, other]),
                ("num_keys",),
            ]
        )
        got, expected = (getattr(store, name)(*arguments) for store in stores)
        assert got == expected, (name, arguments)
        present = [key for key in keys if stores[1].check([key])]
        assert stores[0].multi_get(present) == stores[1].multi_get(present)


def test_many_keys_large_values_and_bad_input(etcd):
    store = EtcdStore(etcd.endpoint, prefix := new_run_id())
    keys = [f"key{i}" for i in range(300)]
    store.multi_set(keys, [key.upper() for key in keys])
    assert store.multi_get(keys) == [key.upper().encode() for key in keys]
    assert sorted(store.list_keys()) == sorted(keys)
    assert EtcdStore(etcd.endpoint, prefix[:-1]).num_keys() == 0

    large = random.Random(0).randbytes(2**20 - 1)
    store.multi_set(["a", "b"], [large, large])
    assert store.get("b") == large
    with pytest.raises(ValueError, match="limit is 1 MiB"):
        store.append("a", b"more")
    with pytest.raises(dist.DistStoreError, match="holds no integer"):
        store.add("key1", 1)
    with pytest.raises(TypeError):
        store.set("a", 5)
    with pytest.raises(ValueError, match="prefix"):
        EtcdStore(etcd.endpoint, "/")


def test_a_wait_ends_with_its_keys_or_its_timeout(etcd):
    reader, writer = (EtcdStore(etcd.endpoint, "waits") for _ in range(2))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(reader.multi_get, ["a", "b"])
        writer.set("b", "2")
        with pytest.raises(dist.DistStoreError, match=r"1 missing, such as \['a'\]"):
            reader.wait(["a", "b"], timedelta(seconds=0.2))
        assert not waiting.done()
        writer.set("a", "1")
        assert waiting.result(120) == [b"1", b"2"]


def test_each_add_counts_once_although_replies_are_lost(etcd):
    losses = random.Random(0)
    with Relay(etcd.ports[0]) as relay, ThreadPoolExecutor(4) as pool:
        store = EtcdStore(relay.endpoint, new_run_id())
        relay.lose_replies(lambda request: b"request_put" in request and losses.random() < 0.3)
        assert sorted(pool.map(lambda _: store.add("n", 1), range(40))) == list(range(1, 41))
        assert store.get("n") == b"40" and relay.replies_lost > 5


@pytest.mark.long
def test_keys_last_as_long_as_anybody_has_the_store_open(etcd):
    prefix = new_run_id()
    writer, reader = (EtcdStore(etcd.endpoint, prefix, ttl=1) for _ in range(2))
    writer.set("key", "value")
    writer.close()
    with pytest.raises(dist.DistStoreError, match="closed"):
        writer.get("key")
    quiet_period(9)
    assert reader.get("key") == b"value"
    del reader
    eventually(lambda: not etcd.keys(prefix))


RANK = """
import sys, torch, torch.distributed as dist
from torch_npu_launcher.etcd import EtcdStore
rank, backend = int(sys.argv[3]), sys.argv[4]
store = EtcdStore(sys.argv[1], sys.argv[2])
if backend == "hccl":
    torch.npu.set_device(rank)
dist.init_process_group(backend, store=store, rank=rank, world_size=2)
total = torch.tensor([rank + 1.0], device="npu" if backend == "hccl" else "cpu")
dist.all_reduce(total)
print(total.item())
dist.destroy_process_group()
"""


@pytest.mark.long
@pytest.mark.parametrize("backend", ["gloo", "hccl"])
def test_a_process_group_starts_on_it(etcd, backend):
    command = [sys.executable, "-c", RANK, etcd.endpoint, new_run_id()]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        Program([*command, 0, backend], env) as first,
        Program([*command, 1, backend], env) as second,
    ):
        for outcome in (first.wait(120), second.wait(120)):
            assert (outcome.status, outcome.stdout) == (0, "3.0\n"), str(outcome)


def test_a_tree_of_ranks_meets_on_it_and_leaves_no_key(etcd):
    store, everyone = EtcdStore(etcd.endpoint, new_run_id()), list(range(10))

    def form(rank):
        yield from light_ranks.join_watchdog(SignedStore(store, b"secret"), everyone, rank)
        return (yield from light_ranks.meet(store, rank, len(everyone)))

    assert len(set(light_ranks.play({rank: form(rank) for rank in everyone}).values())) == 1
    assert store.list_keys() == []
