"""Runs one of the suite's tests on one rank. The fork server imports this, so ranks start fast."""

import itertools
import os
import sys
import types

import torch
import torch.distributed as dist
from torch.testing._internal.common_utils import set_rng_seed

from multiproc.torch_suite import source
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

# With file://, test_DistributedDataParallel reloads its model midway and fails, on Gloo too.
_SETTINGS = {"BACKEND": "hccl", "INIT_METHOD": "env://"}


def _load():
    os.environ.update(_SETTINGS)
    module = types.ModuleType("distributed_test_on_hccl")
    sys.modules[module.__name__] = module  # Some tests pickle the suite's classes.
    exec(compile(source.read()[0], source.PATH, "exec"), vars(module))
    module.HAS_TORCHVISION = False  # With it, some tests add a ResNet-50.
    module.init_multigpu_helper = lambda size, backend: {rank: [rank] for rank in range(size)}
    # The coalesced tests would look for Gloo's names among the profiler's events.
    module.PROFILING_SUPPORTED_BACKENDS.remove("hccl")
    module.CUDA_PROFILING_SUPPORTED_BACKENDS.remove("hccl")
    return module


suite = _load()


class _Test(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def __init__(self, name, me):
        super().__init__(name)
        self.rank = me.rank
        self._me = me
        self._meetings = itertools.count()

    def _barrier(self, wait_for=None, timeout=None):
        # The suite's own polls files ten times a second, and gives up early on a busy machine.
        self._me.meet(f"barrier/{next(self._meetings)}")


def run(me, name, case, folder):
    """Returns whether this rank launched any operation on hccl."""
    os.environ.update(_SETTINGS, WORLD_SIZE=str(me.size), TEMP_DIR=str(folder))
    # Tests that meet again through env:// find the harness's store. One adds 1 to the port.
    os.environ.update(
        MASTER_ADDR=me.store.host,
        MASTER_PORT=str(me.store.port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    suite.MASTER_PORT = me.store.port - 1
    groups = _collect_groups()
    me.init()
    if case.npu_by_default:
        torch.npu.set_device(me.rank)
        torch.set_default_device("npu")
    set_rng_seed()
    test = _Test(name, me)
    test._barrier()
    getattr(test, name)()
    test._barrier()
    return any(map(_has_launched, groups))


def _collect_groups():
    """Returns a list that receives every hccl group that this process creates."""
    groups = []
    plugin = dist.Backend._plugins["HCCL"]

    def create(*arguments):
        groups.append(plugin.creator_fn(*arguments))
        return groups[-1]

    dist.Backend._plugins["HCCL"] = plugin._replace(creator_fn=create)

    class Constructed(ProcessGroupHCCL):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            groups.append(self)

    suite.ProcessGroupHCCL = Constructed
    return groups


def _has_launched(group):
    # Transfers have no sequence number, but the first one with a peer opens a stream.
    return group._get_sequence_number_for_group() > 0 or any(
        group._get_stream_id(p2p=True, peer=peer) >= 0 for peer in range(group.size())
    )
