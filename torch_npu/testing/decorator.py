"""Repeats a test method for several dtypes and formats."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

_Target = TypeVar("_Target")


def _varying(argument: str, values: tuple[object, ...]) -> Callable[[_Target], _Target]:
    def decorate(test: Any) -> Any:
        test._npu_variants = {argument: values, **getattr(test, "_npu_variants", {})}
        return test

    return decorate


def Dtypes(*dtypes: object) -> Callable[[_Target], _Target]:
    """The test takes each as its argument `dtype`."""
    return _varying("dtype", dtypes)


def Formats(*formats: int) -> Callable[[_Target], _Target]:
    """The test takes each as its argument `npu_format`."""
    return _varying("npu_format", formats)


def instantiate_tests(cls: type[_Target]) -> type[_Target]:
    """Replaces each method that has `Dtypes` or `Formats` with one for each combination."""
    for name, test in list(vars(cls).items()):
        if variants := getattr(test, "_npu_variants", None):
            delattr(cls, name)
            for values in itertools.product(*variants.values()):
                label = "_".join([name, *map(_label, values)])
                chosen = dict(zip(variants, values, strict=True))
                setattr(cls, label, _with_arguments(test, chosen))
    return cls


def _with_arguments(test: Callable[..., None], chosen: dict[str, object]) -> Callable[[Any], None]:
    def method(self: Any) -> None:
        test(self, **chosen)

    functools.update_wrapper(method, test)
    del method.__wrapped__  # type: ignore[attr-defined]  # Or pytest would look for fixtures.
    return method


def _label(value: object) -> str:
    return str(getattr(value, "__name__", value)).removeprefix("torch.")
