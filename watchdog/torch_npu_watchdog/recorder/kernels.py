"""Sees every call, DDP's and the functional ones too, as kernels on PyTorch's `c10d` operators.

They sit just above the device's own kernel, so tracing and fake tensors never reach them.
"""

import contextlib
import functools
import sys
import threading
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_npu_watchdog.board.names import OPERATIONS
from torch_npu_watchdog.recorder import (
    call_site,
    dynamo,
    reductions,
    registry,
    streams,
    torch_private,
)
from torch_npu_watchdog.recorder.arguments import Arguments, Schema, tensors_in
from torch_npu_watchdog.recorder.groups import Group, Operation, Template
from torch_npu_watchdog.recorder.progress import plain_wait
from torch_npu_watchdog.recorder.recorder import Recorder

_BELOW = torch_private.keys_below_backend_select()
_MOST_TEMPLATES = 4096
_MEMORY_PERIOD = 1
_OPERATIONS = *OPERATIONS, "monitored_barrier"

_Function = Callable[..., Any]
_unbox_group, _unbox_work = dist.ProcessGroup.unbox, dist.Work.unbox
_libraries: list[torch.library.Library] = []  # A kernel lasts as long as its library.
_this_thread = threading.local()
_memory_read_at = 0.0


@functools.cache
def install() -> None:
    """Registers the kernels and wraps `Work.wait`, once and for good."""
    for full_name in torch_private.operator_names():
        namespace, _, name = full_name.partition("::")
        if namespace not in ("c10d", "_c10d_functional") or "." in name:
            continue
        operator = getattr(getattr(torch.ops, namespace), name).default
        schema = Schema(name, torch_private.argument_names(operator))
        if namespace == "c10d" and schema.group and schema.op in _OPERATIONS:
            _interpose(operator, functools.partial(_make_kernel, schema))
        elif name in ("wait_tensor", "wait_tensors"):
            _interpose(operator, lambda redispatch: functools.partial(_wait_tensors, redispatch))
    dist.Work.wait = wait  # type: ignore[assignment]
    blocks = {
        torch_private.START_COALESCING: _start_block,
        torch_private.END_COALESCING: _end_block,
    }
    for name, wrapper in blocks.items():
        original = getattr(dist.ProcessGroup, name)
        setattr(dist.ProcessGroup, name, functools.partialmethod(wrapper, original))
    c10d, name = dist.distributed_c10d, torch_private.ADD_EPHEMERAL_TIMEOUT
    setattr(c10d, name, functools.partial(_extend_timeouts, getattr(c10d, name)))
    torch_private.forbid_inlining(wait)
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch_npu_watchdog.recorder.", "torch_npu_watchdog.board.rank_file")):
            dynamo.skip(module)


def _extend_timeouts(original: _Function, timeout: timedelta) -> None:
    original(timeout)
    for group in registry.on_devices():
        group.extension += timeout.total_seconds()


def _interpose(operator: Any, make_kernel: Callable[[_Function], _Function]) -> None:
    library = torch.library.Library(operator.namespace, "IMPL")
    _libraries.append(library)
    if operator.namespace != "c10d" or not (own := registry.own_backend()):
        kernel = make_kernel(torch_private.redispatcher(operator))
        library.impl(operator, kernel, "BackendSelect", with_keyset=True)
        return
    # torch_npu has that key, and its own calls need not pass through Python.
    for key in "CPU", "CUDA", "SparseCPU", "SparseCUDA":
        if torch_private.has_kernel(operator, key):
            original = torch.library.get_kernel(operator, key)
            kernel = make_kernel(functools.partial(own.call_kernel, original))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Warning only once for all operators")
                library.impl(operator, kernel, key, with_keyset=True)


def _make_kernel(schema: Schema, redispatch: _Function) -> _Function:
    inputs_at, group_at, is_any_source = schema.group - 1, schema.group, schema.op == "recv"
    is_any_source &= not schema.peer
    read_reduction, is_barrier = reductions.reader(), schema.op == "barrier"

    def kernel(keys: Any, *arguments: Any) -> Any:
        keys &= _BELOW
        if (recorder := registry.recorder) is None:
            return redispatch(keys, *arguments)
        outputs = tensors_in(arguments[0])
        inputs = tensors_in(arguments[inputs_at]) if inputs_at else outputs
        if not (inputs or outputs):
            return redispatch(keys, *arguments)
        first = (inputs or outputs)[0]
        group = registry.find(_unbox_group(arguments[group_at]), first)
        if group is None or (
            group.is_stream_ordered and _device(recorder, first, is_barrier).is_capturing()
        ):
            return redispatch(keys, *arguments)
        if is_any_source:
            group.receives_from_any = True
            return redispatch(keys, *arguments)
        key = (
            schema,
            tuple([tensor.shape for tensor in outputs]),
            tuple([tensor.shape for tensor in inputs]) if inputs_at else (),
            first.dtype,
            read_reduction(arguments[schema.reduction]) if schema.reduction else None,
            arguments[schema.peer] if schema.peer else -1,
            arguments[schema.tag] if schema.tag else 0,
            tuple(map(tuple, arguments[schema.splits : schema.splits + 2]))
            if schema.splits
            else (),
            call_site.find(1),
        )
        template = group.templates.get(key) or _new_template(group, key)
        if template is None:
            return redispatch(keys, *arguments)
        if recorder.job.settings.nan_check and not template.receives:
            _check_for_nan(recorder, template, inputs)
        operation = begin(recorder, template)
        try:
            result = redispatch(keys, *arguments)
        except BaseException as error:
            recorder.refuse(operation, error)
            raise
        boxed = result[-1] if type(result) is tuple else result
        launched(recorder, operation, None if boxed is None else _unbox_work(boxed), outputs)
        return result

    return kernel


def _new_template(group: Group, key: tuple[Any, ...]) -> Template | None:
    """None for a peer that the group does not have, which is the backend's to refuse."""
    schema, outputs, inputs, *rest, site = key
    arguments = Arguments(schema, outputs, inputs if schema.group > 1 else outputs, *rest)
    if schema.op in ("send", "recv") and not 0 <= arguments.peer < len(group.members):
        return None
    if len(group.templates) >= _MOST_TEMPLATES:
        group.templates.clear()
    group.templates[key] = group.template(arguments, arguments.as_call(group.members), site)
    return group.templates[key]


def begin(recorder: Recorder, template: Template) -> Operation:
    """Records a call that is about to be made, and marks its start on a device."""
    device = recorder.progress.device if template.queue.group.is_stream_ordered else None
    start = device.mark() if device else None
    operation = recorder.begin(template)
    if device:
        operation.events.append(start)
        operation.timeout = template.queue.group.read_timeout()
    return operation


def launched(recorder: Recorder, operation: Operation, work: Any, outputs: list[Tensor]) -> None:
    """Records that the backend has taken a call, and how its end will be seen."""
    template = operation.template
    is_stream_ordered = template.queue.group.is_stream_ordered
    if is_stream_ordered and (block := getattr(_this_thread, "block", None)) is not None:
        block.append(operation)  # It is launched when the block ends.
        return
    if work is not None:
        operation.work, recorder.by_work[work] = work, operation
        # One from C++, as DDP's are, is waited for where it cannot be seen.
        operation.awaited = not template.is_from_api
        if not template.is_from_api:
            _follow_unseen(recorder, operation, outputs)
    elif is_stream_ordered and recorder.progress.device:
        operation.events.append(recorder.progress.device.mark())
    else:
        operation.ended = time.monotonic()
    operation.is_launched = True


def _follow_unseen(recorder: Recorder, operation: Operation, outputs: list[Tensor]) -> None:
    operation.storages = torch_private.storage_ids(outputs)
    recorder.by_storage.update(dict.fromkeys(operation.storages, operation))
    template = operation.template
    if template.is_pollable and not template.queue.group.is_stream_ordered:
        with contextlib.suppress(RuntimeError):  # Not every work has a future.
            operation.work.get_future().add_done_callback(functools.partial(_note_end, operation))


def _note_end(operation: Operation, future: torch.futures.Future[Any]) -> None:
    with contextlib.suppress(Exception):  # The poll finds a failure.
        future.value()
        operation.ended = operation.ended or time.monotonic()


def _device(recorder: Recorder, tensor: Tensor, is_barrier: bool) -> streams.Device:
    global _memory_read_at
    progress = recorder.progress
    # A barrier's tensor is a dummy, and one may come before the script has chosen its device.
    if progress.device is None or (progress.device.device != tensor.device and not is_barrier):
        progress.device = streams.Device(tensor.device)
        recorder.state.device = progress.device.index
    if time.monotonic() - _memory_read_at > _MEMORY_PERIOD:
        _memory_read_at, recorder.state.memory = time.monotonic(), progress.device.allocated_bytes()
    return progress.device


def _check_for_nan(recorder: Recorder, template: Template, inputs: list[Tensor]) -> None:
    dense = (tensor for tensor in inputs if tensor.layout is torch.strided)
    if template.input_bytes and any(t.is_floating_point() and t.isnan().any() for t in dense):
        call, name = template.call, template.queue.group.name
        recorder.report_fault(
            "nonfinite", f"The input of {call.op} in group '{name}' holds NaN, at {call.site}."
        )


# Under this name, by which pybind11 knows that a subclass's `super().wait()` means its own.
@functools.wraps(plain_wait)
def wait(work: Any, *arguments: Any, **options: Any) -> Any:
    """Stands in for `Work.wait`, so that a wait is seen and a verdict can end it."""
    recorder = registry.recorder
    operation = recorder.by_work.get(work) if recorder else None
    if recorder is None or operation is None or options.keys() - {"timeout"}:
        return plain_wait(work, *arguments, **options)
    return recorder.wait(operation, plain_wait, work, *arguments, *options.values())


def _wait_tensors(redispatch: _Function, keys: Any, argument: Any) -> Any:
    wait = functools.partial(redispatch, keys & _BELOW, argument)
    if (recorder := registry.recorder) and recorder.by_storage:
        operations = map(recorder.by_storage.get, torch_private.storage_ids(tensors_in(argument)))
        for operation in dict.fromkeys(filter(None, operations)):
            wait = functools.partial(recorder.wait, operation, wait)
    return wait()


def _start_block(group: Any, original: _Function, *arguments: Any) -> Any:
    result = original(group, *arguments)
    _this_thread.block = []
    return result


def _end_block(group: Any, original: _Function, *arguments: Any) -> Any:
    """One work object stands for all the block's calls."""
    operations, _this_thread.block = getattr(_this_thread, "block", None) or [], None
    recorder = registry.recorder
    try:
        work = original(group, *arguments)
    except BaseException as error:
        for operation in reversed(operations):
            if recorder:
                recorder.refuse(operation, error)
        raise
    if recorder and operations:
        launched_together(recorder, operations, work)
    return work


def launched_together(recorder: Recorder, operations: list[Operation], work: Any) -> None:
    """As `launched`, for the calls of a batch, which have one work object."""
    *others, last = operations
    launched(recorder, last, work, [])
    for operation in others:
        operation.leader, operation.awaited, operation.is_launched = last, False, True
