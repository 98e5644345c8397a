"""Each device's random state: 16 bytes, a seed and then an offset."""

from collections.abc import Iterable

import torch

from torch_npu import _C
from torch_npu.npu._runtime import Device, device_count, index_of


def _generator(device: Device = None) -> torch.Generator:
    # Seeding must not fix the list of devices. Until something has, the current one is the first.
    is_first = device is None and not _C.is_initialized()
    return _C.default_generator(0 if is_first else index_of(device))


def _default_generators() -> tuple[torch.Generator, ...]:
    return tuple(map(_C.default_generator, range(device_count())))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """`torch.manual_seed` calls this, so it must work without starting the runtime."""
    for index in range(_C.MAX_DEVICES):
        _C.default_generator(index).manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
