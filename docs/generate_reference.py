"""The mkdocs hook and the griffe extension that generate the command and API references from the specs."""

import inspect
import re
from pkgutil import resolve_name
from typing import Any

import griffe

from zsvqa_hf.cli.commands import COMMANDS
from zsvqa_hf.cli.parsing import Command, format_help, get_flags

_COMMANDS_MARKER = "<!-- commands -->"


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Replace the marker with a section for each command."""
    return markdown.replace(_COMMANDS_MARKER, "\n\n".join(map(_format_command, COMMANDS.values())))


def _format_command(command: Command) -> str:
    lines = [f"## zsvqa {command.name}", "", command.description]
    if command.fields:
        lines += ["", "| option | description |", "| --- | --- |"]
    for field in sorted(command.fields, key=lambda field: not field.option.positional):
        if field.option.positional:
            usage = field.option.metavar or field.name.upper()
        else:
            usage = f"{get_flags(field)[0]} {field.option.metavar or ''}".strip()
        lines.append(f"| `{usage}` | {format_help(field)} |")
    return "\n".join(lines)


class SpecSignatures(griffe.Extension):
    """Gives each function under `accept_fields` the parameters and the docstring that it has at run time."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if not any("accept_fields" in str(decorator.value) for decorator in func.decorators):
            return
        function = resolve_name(f"{func.module.path}:{func.name}")
        func.parameters = griffe.Parameters(*map(_convert_parameter, inspect.signature(function).parameters.values()))
        if func.docstring:
            func.docstring.value = function.__doc__


def _convert_parameter(parameter: inspect.Parameter) -> griffe.Parameter:
    annotation = re.sub(r"ForwardRef\('([^']*)'\)", r"\1", inspect.formatannotation(parameter.annotation))
    return griffe.Parameter(
        parameter.name,
        annotation=re.sub(r"(\w+\.)+", "", annotation),
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )
