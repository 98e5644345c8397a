"""One end of a test between two nodes: ``python -m ... HOST PORT PREFIX END DEVICES``.

Each device has its own way into the network, so each is tried, against its like on the other node.
`hccl` signs what it puts in the store with the job's secret, which comes in the environment.
"""

import json
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from torch_npu.health.checks._links import exchange
from torch_npu_launcher.preflight._runner import LINK_SECONDS
from torch_npu_launcher.util._console import first_line
from torch_npu_launcher.util._torch_private import PrefixStore, TCPStore


def _probe(store: PrefixStore, end: int, devices: int) -> float:
    timeout = timedelta(seconds=LINK_SECONDS)
    rates = []
    for index in range(devices):
        torch.accelerator.set_device_index(index)
        own = PrefixStore(str(index), store)
        dist.init_process_group("hccl", store=own, rank=end, world_size=2, timeout=timeout)
        result = exchange(dist.group.WORLD, 1 - end)
        dist.destroy_process_group()
        if result.wrong:
            raise RuntimeError(
                f"{result.wrong} of {result.transfers} transfers to device {index} were corrupt"
            )
        rates.append(result.bandwidth)
    return float(min(rates))


def _main(host: str, port: str, prefix: str, end: str, devices: str) -> None:
    store = PrefixStore(prefix, TCPStore(host, int(port), timeout=timedelta(seconds=LINK_SECONDS)))
    try:
        result = {"bytes_per_second": _probe(store, int(end), int(devices))}
    except Exception as error:
        sys.exit(first_line(error))
    print(json.dumps(result))


if __name__ == "__main__":
    _main(*sys.argv[1:])
