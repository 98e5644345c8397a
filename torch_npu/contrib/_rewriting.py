"""Wrappers that turn `cuda` into `npu` and `nccl` into `hccl` in a call's arguments."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity

_DEVICE_KEYWORDS = ("device", "device_type", "device_id", "device_ids", "output_device", "dtype")


def to_npu(value: Any) -> Any:
    """Anything but a name of a CUDA device or tensor type comes back as it is."""
    if isinstance(value, str):
        return re.sub(r"^(torch\.)?cuda(?=$|:\d+$|\.\w+Tensor$)", r"\1npu", value)
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    return value


def to_hccl(backend: Any) -> Any:
    """Rewrites a backend's name, also one such as `cpu:gloo,cuda:nccl`."""
    if not isinstance(backend, str):
        return backend
    return backend.lower().replace("nccl", "hccl").replace("cuda:", "npu:")


def with_npu_devices(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rewrites the positional arguments, and the keywords that can name a device."""

    @functools.wraps(function)
    def rewriting(*arguments: Any, **options: Any) -> Any:
        for name in _DEVICE_KEYWORDS if options else ():
            if isinstance(value := options.get(name), list):
                options[name] = [to_npu(each) for each in value]
            elif value is not None:
                options[name] = to_npu(value)
        return function(*[to_npu(each) for each in arguments], **options)

    return rewriting


def _rewriting_argument(
    function: Callable[..., Any], position: int, name: str, rewrite: Callable[[Any], Any]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def rewriting(*arguments: Any, **options: Any) -> Any:
        if name in options:
            options[name] = rewrite(options[name])
        rewritten = (rewrite(each) if at == position else each for at, each in enumerate(arguments))
        return function(*rewritten, **options)

    return rewriting


def with_hccl(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    """`position` is that of the argument `backend`."""
    return with_npu_devices(_rewriting_argument(function, position, "backend", to_hccl))


def with_npu_locations(load: Callable[..., Any]) -> Callable[..., Any]:
    """For `torch.load` and its `map_location`."""

    def rewrite(location: Any) -> Any:
        if not isinstance(location, dict):
            return to_npu(location)
        # The file may come from a GPU, or from this program.
        return {tag: to_npu(new) for old, new in location.items() for tag in (old, to_npu(old))}

    return _rewriting_argument(load, 1, "map_location", rewrite)


def with_npu_activities(initialize: Callable[..., None]) -> Callable[..., None]:
    """For the constructors of `torch.profiler.profile` and `torch.autograd.profiler.profile`."""

    def rewrite(activity: Any) -> Any:
        if isinstance(activity, dict):
            return {rewrite(key): kinds for key, kinds in activity.items()}
        return ProfilerActivity.PrivateUse1 if activity == ProfilerActivity.CUDA else activity

    @functools.wraps(initialize)
    def rewriting(self: object, *arguments: Any, **options: Any) -> None:
        uses_cuda = options.pop("use_cuda", None)
        if isinstance(self, torch.profiler.profile):
            given = options.get("activities")
            given = torch.profiler.supported_activities() if given is None else given
            wanted = [*map(rewrite, given), *[ProfilerActivity.PrivateUse1] * bool(uses_cuda)]
            options["activities"] = [
                each for at, each in enumerate(wanted) if each not in wanted[:at]
            ]
        else:
            options["use_device"] = "npu" if uses_cuda else to_npu(options.get("use_device"))
        initialize(self, *arguments, **options)

    return rewriting


def class_with_npu_devices(original: type) -> type:
    """Stands for a class of PyTorch's that cannot be changed, and makes instances of that."""
    construct = with_npu_devices(original)

    class AliasMeta(type(original)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            return (construct if cls is alias else super().__call__)(*arguments, **options)

        def __instancecheck__(cls, value: object) -> bool:
            return cls.__subclasscheck__(type(value))

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, original) if cls is alias else type.__subclasscheck__(cls, kind)

    alias: type = AliasMeta(original.__name__, (original,), {"__module__": "torch"})
    return alias
