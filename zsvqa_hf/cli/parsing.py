"""Deriving a command's flags from its spec."""

import inspect
import json
import os
import re
from argparse import SUPPRESS, Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.specs.base import Spec, SpecField

COMMANDS: dict[str, "Command"] = {}

_KEYWORD = re.compile(r"""`([a-z_0-9]+)=(?:True|["']?([^`]*?)["']?)`""")


@dataclass(frozen=True)
class Command:
    """A subcommand. Its function receives only the options that were given, so each default stays in its spec."""

    name: str
    function: Callable[..., None]
    fields: Sequence[SpecField]

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    def build_parser(self) -> ArgumentParser:
        parser = ArgumentParser(
            f"zsvqa {self.name}", description=self.description, argument_default=SUPPRESS, allow_abbrev=False
        )
        for field in self.fields:
            parser.add_argument(*get_flags(field), help=format_help(field), **_derive_argument(field))
        return parser

    def run(self, args: Sequence[str]) -> None:
        self.function(**vars(self.build_parser().parse_intermixed_args(args)))


def register_command(name: str, *specs: type[Spec]) -> Callable[[Callable[..., None]], None]:
    """Register a function as a command with the options of `specs`. Its docstring is the command's help."""
    fields = [field for spec in specs for field in spec.iter_fields() if not field.option.python_only]
    return lambda function: COMMANDS.update({name: Command(name, function, fields)})


def get_flags(field: SpecField) -> tuple[str, ...]:
    """Return the field's spellings on the command line, or its name if it is positional."""
    if field.option.positional:
        return (field.name,)
    return field.option.flags or (f"--{field.name.replace('_', '-')}",)


def format_help(field: SpecField) -> str:
    """Return the field's help, with its default."""
    parts = [format_flags(field.option.help)]
    if field.option.repeatable or _get_mapping_type(field):
        parts.append("May be repeated.")
    if type(field.default) in (int, float, str):
        parts.append(f"Default: {field.default}.")
    return " ".join(parts)


def format_flags(message: str) -> str:
    """Spell each option in `message` as a flag: `skip_bad_images=True` becomes --skip-bad-images."""
    irregular = {field.name: field.option.flags for command in COMMANDS.values() for field in command.fields}

    def format_flag(match: re.Match[str]) -> str:
        flag, *_ = irregular.get(match[1]) or [f"--{match[1].replace('_', '-')}"]
        if match[2] == "False":
            return f"--no-{flag.removeprefix('--')}"
        return f"{flag} {match[2]}" if match[2] else flag

    return _KEYWORD.sub(format_flag, message)


def _derive_argument(field: SpecField) -> dict[str, Any]:
    """Derive the keywords of `add_argument` from the field's type."""
    option, is_required = field.option, field.option.required or field.default is MISSING
    sequence = _find_type(field, Sequence, Iterable)
    item_type = _list_types(get_args(sequence)[0] if sequence else field.annotation)[0]
    parse = item_type if item_type in (int, float) else str
    if option.positional:
        argument: dict[str, Any] = {"metavar": option.metavar or field.name.upper()}
        if sequence or not is_required:
            argument["nargs"] = "?" if not sequence else "+" if is_required else "*"
    else:
        argument = {"dest": field.name, "required": is_required}
        if bool in _list_types(field.annotation):
            return argument | {"action": BooleanOptionalAction if field.default is None else "store_true"}
        argument["metavar"] = option.metavar
        if mapping := _get_mapping_type(field):
            return argument | {"action": _CollectJsonPairs if get_args(mapping)[1] is Any else _CollectPairs}
        if option.comma_separated:
            return argument | {"action": _ExtendCommaSeparated, "nargs": "+", "const": parse}
        if sequence:
            argument |= {"action": "append"} if option.repeatable else {"action": "extend", "nargs": "+"}
    if literal := _find_type(field, Literal):
        return argument | {"choices": get_args(literal), "metavar": None}
    return argument if parse is str else argument | {"type": parse}


def _list_types(annotation: Any) -> list[Any]:
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return [member for member in members if member is not NoneType]


def _find_type(field: SpecField, *origins: Any) -> Any:
    return next((member for member in _list_types(field.annotation) if get_origin(member) in origins), None)


def _get_mapping_type(field: SpecField) -> Any:
    """Return the field's type if it can only be a mapping, which the command line gives as NAME=VALUE pairs."""
    return _find_type(field, Mapping) if len(_list_types(field.annotation)) == 1 else None


class _ExtendCommaSeparated(Action):
    """Collects values that are separated by spaces or commas. `const` converts each one."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, texts: Any, flag: str | None = None) -> None:
        # A model may be a path, and a path may contain commas.
        parts = [part for text in texts for part in ([text] if os.sep in text else text.split(",")) if part]
        try:
            setattr(namespace, self.dest, [*getattr(namespace, self.dest, []), *map(self.const, parts)])
        except ValueError:
            raise ZsvqaError(f"{flag} takes integers, not {' '.join(texts)}.") from None


class _CollectPairs(Action):
    """Collects a repeated NAME=VALUE into a dictionary."""

    @staticmethod
    def parse_value(value: str) -> Any:
        return value

    def __call__(self, parser: ArgumentParser, namespace: Namespace, text: Any, flag: str | None = None) -> None:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise ZsvqaError(f"{flag} {text} needs a name and an equals sign: {flag} {self.metavar}.")
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | {name: self.parse_value(value)})


class _CollectJsonPairs(_CollectPairs):
    """Parses each value as JSON, with booleans in any letter case. Any other value is a string."""

    @staticmethod
    def parse_value(value: str) -> Any:
        try:
            return json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except ValueError:
            return value
