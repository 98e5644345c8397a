"""The watchdog's variables. Spaces and letter case are forgiven."""

import contextlib
import os
from typing import NamedTuple

_ON = "1", "true", "yes", "on"
_OFF = "0", "false", "no", "off"
_SWITCH = "TORCH_NPU_WATCHDOG"


class SettingError(ValueError):
    """Names the variable, and what it takes."""


class Settings(NamedTuple):
    stall_limit: float = 30
    heartbeat_limit: float = 60  # 0 for none.
    grace: float | None = 120  # Until a rank that ignores a fatal verdict is terminated.
    nan_check: bool = False
    recorder_size: int = 2000
    run_id: str = ""
    temporary: str = "/tmp"
    # Absolute, since the script may change its directory. Empty if unset.
    incident_folder: str = ""
    dump_prefix: str = ""
    pipe_prefix: str = ""
    status_folder: str = ""
    status_interval: int = 2


def read() -> Settings:
    """Reads all settings from the environment. Raises SettingError for a malformed one."""
    handling = _integer("HCCL_ASYNC_ERROR_HANDLING", 1, 0, 3)
    handling = _integer("TORCH_HCCL_ASYNC_ERROR_HANDLING", handling, 0, 3)
    grace = _seconds("TORCH_HCCL_GRACE_PERIOD_SEC", 120)
    run_id = text("TORCHELASTIC_RUN_ID")
    saves_status = _flag("TORCH_HCCL_STATUS_SAVE_ENABLE")
    return Settings(
        stall_limit=_seconds("TORCH_HCCL_STALL_WARN_SEC", 30),
        heartbeat_limit=_seconds("TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC", 60),
        grace=grace if handling % 2 else None,
        nan_check=_flag("TORCH_HCCL_NAN_CHECK"),
        recorder_size=_integer("TORCH_HCCL_TRACE_BUFFER_SIZE", 2000, 0, 10**7),
        run_id="" if run_id == "none" else run_id,  # torchrun's default.
        temporary=os.path.abspath(text("TMPDIR") or "/tmp"),
        incident_folder=_path("TORCH_NPU_INCIDENT_DIR"),
        dump_prefix=_path("TORCH_HCCL_DEBUG_INFO_TEMP_FILE"),
        pipe_prefix=_path("TORCH_HCCL_DEBUG_INFO_PIPE_FILE"),
        status_folder=(_path("TORCH_HCCL_STATUS_SAVE_PATH") or "/tmp") if saves_status else "",
        status_interval=_integer("TORCH_HCCL_STATUS_SAVE_INTERVAL", 2, -(2**31), 2**31),
    )


def is_for_all_backends() -> bool:
    """Whether TORCH_NPU_WATCHDOG is `all`."""
    return text(_SWITCH).lower() == "all"


def check_switch() -> None:
    """Raises SettingError if TORCH_NPU_WATCHDOG is malformed."""
    if text(_SWITCH).lower() not in ("", "all", *_ON, *_OFF):
        raise _malformed(_SWITCH, "0, 1 or all")


def text(name: str) -> str:
    """A variable's value without surrounding spaces, or an empty one."""
    return os.environ.get(name, "").strip()


def _path(name: str) -> str:
    # Not abspath, which would drop the last slash of a prefix.
    return text(name) and os.path.join(os.getcwd(), text(name))


def _flag(name: str) -> bool:
    if text(name).lower() not in ("", *_ON, *_OFF):
        raise _malformed(name, "0 or 1")
    return text(name).lower() in _ON


def _seconds(name: str, default: float) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text(name) or default)) <= 1e9:
            return value
    raise _malformed(name, "a number of seconds, such as 30")


def _integer(name: str, default: int, lowest: int, highest: int) -> int:
    with contextlib.suppress(ValueError):
        if lowest <= (value := int(text(name) or default)) <= highest:
            return value
    raise _malformed(name, f"a whole number from {lowest} to {highest}")


def _malformed(name: str, accepted: str) -> SettingError:
    return SettingError(f"{name}={text(name)!r} is not valid. Set it to {accepted}, or unset it.")
