"""Declaring an option, validating it, and deriving a function's keywords from a spec."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, fields
from functools import wraps
from numbers import Real
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_args

from zsvqa_hf.errors import ZsvqaError

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="Spec")
T = TypeVar("T")


class Bounds(NamedTuple):
    """The numbers that an option accepts."""

    description: str
    contains: Callable[[Any], bool]

    def validate(self, name: str, value: object) -> None:
        """Raise `ZsvqaError` unless `value` is a number within the bounds."""
        if not (isinstance(value, Real) and self.contains(value)):
            raise ZsvqaError(f"`{name}=` is {value!r}. Pass {self.description}.")


def require_integer(minimum: int) -> Bounds:
    """Return the bounds of an integer that is at least `minimum`."""
    return Bounds(f"an integer above {minimum - 1}", lambda value: hasattr(value, "__index__") and value >= minimum)


COUNT = require_integer(1)
POSITIVE = Bounds("a number above 0", lambda value: 0 < value < math.inf)
FINITE = Bounds("a finite number", math.isfinite)
SEED = Bounds("an integer from 0 to 2^63 - 1", lambda value: hasattr(value, "__index__") and 0 <= value < 2**63)


@dataclass(frozen=True)
class Option:
    """The metadata of a spec's field, given as `Annotated[TYPE, Option(...)]`.

    Attributes:
        help: The description in `--help` and in the function's docstring.
        metavar: The placeholder of the value on the command line.
        bounds: The numbers that the field accepts. None is always accepted.
        flags: The spellings on the command line, if they are not the field's name with hyphens.
        positional: The command takes the value as a positional argument.
        required: The command requires the flag, although the field has a default.
        repeatable: The flag takes one value and may be repeated. Other list flags take all following values.
        comma_separated: The values of a list flag may also be separated by commas.
        python_only: The command has no flag for the field.
    """

    help: str
    metavar: str | None = None
    bounds: Bounds | None = None
    _: KW_ONLY
    flags: tuple[str, ...] = ()
    positional: bool = False
    required: bool = False
    repeatable: bool = False
    comma_separated: bool = False
    python_only: bool = False


class SpecField(NamedTuple):
    name: str
    annotation: Any
    default: Any  # `dataclasses.MISSING` if the field has none
    option: Option


@dataclass(frozen=True)
class Spec:
    """A group of options. Specs are composed by inheritance, and are validated when they are constructed."""

    def __post_init__(self) -> None:
        for field in self.iter_fields():
            if field.option.bounds and (value := getattr(self, field.name)) is not None:
                field.option.bounds.validate(field.name, value)

    @classmethod
    def iter_fields(cls) -> Iterator[SpecField]:
        """Yield the fields in the order of the constructor's parameters."""
        for field in sorted(fields(cls), key=lambda field: field.kw_only is True):
            annotation, option = get_args(field.type)
            yield SpecField(field.name, annotation, field.default, option)

    def get_values(self, *groups: type["Spec"]) -> dict[str, Any]:
        """Return the values of the fields that `groups` declare, as keyword arguments."""
        return {field.name: getattr(self, field.name) for group in groups for field in fields(group)}

    def get_overrides(self, *groups: type["Spec"]) -> dict[str, Any]:
        """Return those of `get_values(*groups)` that differ from their defaults."""
        defaults = {field.name: field.default for field in fields(self)}
        return {name: value for name, value in self.get_values(*groups).items() if value != defaults[name]}


def accept_fields(spec_class: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Turn a function of one spec into a function whose parameters are the spec's fields.

    Type checkers see the parameters through `P`. `inspect.signature` and `help` see them too: each field is listed
    under `Args:` in the docstring.
    """

    def decorate(function: Callable[[S], R]) -> Callable[P, R]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(spec_class(*args, **kwargs))

        spec_fields = {field.name: field for field in spec_class.iter_fields()}  # type: ignore[attr-defined]
        parameters = [
            parameter.replace(annotation=spec_fields[name].annotation)
            for name, parameter in inspect.signature(spec_class).parameters.items()
        ]
        call.__signature__ = inspect.signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        call.__doc__ = add_parameter_docs(function.__doc__, spec_fields.values())
        return call

    return decorate


def add_parameter_docs(docstring: str | None, spec_fields: Iterable[SpecField]) -> str:
    """Return `docstring` with the help of each field in place of the body of its `Args:` section."""
    summary, _, rest = inspect.cleandoc(docstring or "").partition("\n\nArgs:\n")
    arguments = "\n".join(f"    {field.name}: {field.option.help}" for field in spec_fields)
    return "\n\n".join([summary, f"Args:\n{arguments}", *rest.split("\n\n")[1:]])


def to_list(values: T | Iterable[T]) -> list[T]:
    """Normalize an option that takes one value or several."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
