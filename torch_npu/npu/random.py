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
    """Seeds the current device's generator."""
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seeds every device's generator. `torch.manual_seed` calls it, so it starts no runtime."""
    for index in range(_C.MAX_DEVICES):
        _C.default_generator(index).manual_seed(int(seed))


def seed() -> None:
    """Seeds the current device's generator with a random number."""
    _generator().seed()


def seed_all() -> None:
    """Seeds every device's generator with one and the same random number."""
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    """The seed of the current device's generator."""
    return _generator().initial_seed()


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    """The state of a device's generator, as a CPU tensor of bytes."""
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    """Puts a device's generator back in a state from `get_rng_state`."""
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    """The states of all visible devices' generators, by index."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Puts the devices' generators back in the states from `get_rng_state_all`."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
