"""`profile`, its schedule, and `analyse`, under the name that Huawei's package has for them."""

import gc
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerAction, ProfilerActivity

from torch_npu import npu
from torch_npu._errors import ErrCode, prof_error
from torch_npu._torch_private import _ExperimentalConfig
from torch_npu.npu import _mstx
from torch_npu.profiler._config import ExperimentalConfig, check_export_type
from torch_npu.profiler.analysis import view
from torch_npu.profiler.analysis.folder import analyse_folders

__all__ = ["analyse", "profile", "schedule", "supported_activities"]


def supported_activities() -> set[ProfilerActivity]:
    """What `profile` can record: the CPU and the NPU."""
    return {ProfilerActivity.CPU, ProfilerActivity.PrivateUse1}


def schedule(
    wait: int,
    active: int,
    warmup: int = 0,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Callable[[int], ProfilerAction]:
    """As `torch.profiler.schedule`, but by position `active` comes before `warmup`."""
    counts = {
        "wait": wait,
        "active": active,
        "warmup": warmup,
        "repeat": repeat,
        "skip_first": skip_first,
        "skip_first_wait": skip_first_wait,
    }
    for name, count in counts.items():
        least = int(name == "active")
        if not isinstance(count, int) or count < least:
            raise ValueError(
                f"{name} must be a whole number, {least} or more, but got {count!r}."
                + prof_error(ErrCode.VALUE)
            )
    return torch.profiler.schedule(**counts)


def analyse(
    profiler_path: str | os.PathLike[str],
    max_process_number: int | None = None,
    export_type: object = None,
) -> None:
    """Write the tables of a `*_ascend_pt` folder, or of all such folders in this one."""
    check_export_type(export_type)
    analyse_folders(Path(profiler_path))


class profile(torch.profiler.profile):
    """`torch.profiler.profile`, with this package's options, and both activities by default."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        experimental_config: ExperimentalConfig | None = None,
        with_stack: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(experimental_config, ExperimentalConfig | None):
            raise TypeError(
                "experimental_config must be a torch_npu.profiler._ExperimentalConfig, but got "
                f"{experimental_config!r}." + prof_error(ErrCode.TYPE)
            )
        wanted = set(activities or supported_activities())
        if others := wanted - supported_activities():
            raise ValueError(
                f"The activities are ProfilerActivity.CPU and .NPU, but got {others.pop()!r}."
                + prof_error(ErrCode.VALUE)
            )
        self._config = experimental_config or ExperimentalConfig()
        self._exported: tempfile.TemporaryDirectory[str] | None = None
        self._has_result = self._is_starting = False
        self._metadata: dict[str, object] = {}
        self._collections: list[list[int]] = []
        super().__init__(
            activities=wanted,
            with_stack=with_stack,
            # Or export_stacks would find none.
            experimental_config=_ExperimentalConfig(verbose=with_stack),
            **options,
        )

    def prepare_trace(self) -> None:
        """Begins the warm-up of a recording."""
        self._has_result = False
        super().prepare_trace()

    def start_trace(self) -> None:
        """Begins a recording, and drops the last one."""
        if self._exported is not None:
            self._exported.cleanup()
        self._exported, self._collections = None, []
        self._is_starting = True
        try:
            super().start_trace()
        finally:
            self._is_starting = False
        _mstx.shows_domain = self._config._shows_domain
        if self._config._gc_threshold is not None:
            gc.callbacks.append(self._time_collection)

    def stop_trace(self) -> None:
        """Ends the recording, which can then be exported."""
        _mstx.shows_domain = None
        if self._time_collection in gc.callbacks:
            gc.callbacks.remove(self._time_collection)
        ended = [each for each in self._collections if len(each) == 2]
        super().add_metadata_json(view.EXTRAS, view.pack(self._metadata, ended))
        super().stop_trace()
        self._has_result = True

    def _time_collection(self, phase: str, info: object) -> None:
        if phase == "start":
            self._collections.append([time.time_ns()])
        elif self._collections:
            self._collections[-1].append(time.time_ns())
            start, end = self._collections[-1]
            if end - start < 1e6 * (self._config._gc_threshold or 0):
                self._collections.pop()

    def add_metadata(self, key: str, value: str) -> None:
        """Adds a string to every recording that ends after this call."""
        self.add_metadata_json(key, json.dumps(value))

    def add_metadata_json(self, key: str, value: str) -> None:
        """Adds a JSON value to every recording that ends after this call."""
        if self._is_starting:  # PyTorch's own.
            super().add_metadata_json(key, value)
            return
        try:
            if key in view.RESERVED_KEYS:
                raise ValueError("the trace needs that key")
            self._metadata[key] = json.loads(value)
        except ValueError as error:
            raise ValueError(
                f"Cannot add the JSON metadata {key!r}: {error}." + prof_error(ErrCode.VALUE)
            ) from None

    def _raw_trace(self) -> Path:
        """PyTorch exports a trace only once."""
        if not self._has_result:
            raise RuntimeError(
                "The profiler has no finished recording. Export after stop() or in "
                "on_trace_ready, and check that the schedule reaches an active step."
                + prof_error(ErrCode.UNAVAIL)
            )
        if self._exported is None:
            folder = tempfile.TemporaryDirectory(prefix="torch-npu-profile-")
            super().export_chrome_trace(os.path.join(folder.name, "trace.json"))
            self._exported = folder
        return Path(self._exported.name, "trace.json")

    def export_chrome_trace(self, output_path: str | os.PathLike[str]) -> None:  # type: ignore[override]
        """Writes the last recording as a Chrome trace. A name with `.gz` compresses it."""
        view.write(self._raw_trace(), Path(output_path))

    def export_stacks(
        self, output_path: str | os.PathLike[str], metric: str = "self_cpu_time_total"
    ) -> None:
        """Writes the stacks and their times, for a flame graph. Needs `with_stack=True`."""
        if not self.with_stack:
            raise ValueError("export_stacks needs with_stack=True." + prof_error(ErrCode.PARAM))
        super().export_stacks(os.fspath(output_path), metric.replace("npu", "cuda"))

    def export_memory_timeline(
        self, output_path: str | os.PathLike[str], device: str | None = None
    ) -> None:
        """Writes the memory of a device, by default the current one, over time."""
        device = device or f"npu:{npu.current_device()}"
        super().export_memory_timeline(os.fspath(output_path), device)
