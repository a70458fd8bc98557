"""Telling the user's code from installed libraries, and describing it without comments or formatting."""

import ast
import dis
import inspect
import linecache
import site
import sysconfig
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from zsvqa_hf.io.hashing import hash_json

# These opcodes vary with the line breaks, and with the statements that were compiled together.
_LAYOUT_OPCODES = frozenset({"EXTENDED_ARG", "NOP", "PUSH_NULL"})
_JUMP_OPCODES = frozenset(dis.hasjrel)


@cache
def is_library_file(filename: str) -> bool:
    """Return whether a file belongs to Python, to an installed package or to this package."""
    path = Path(filename).resolve()
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), str(Path(__file__).parents[2])]
    return (
        filename.startswith("<frozen ")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(path.is_relative_to(Path(root).resolve()) for root in roots)
    )


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of every function, class and comprehension nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def list_instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Return each instruction's opcode name and argument. A jump's argument is an index into the result."""
    instructions = [item for item in dis.get_instructions(code) if item.opname not in _LAYOUT_OPCODES]
    offsets = [item.offset for item in instructions]

    def get_argument(item: dis.Instruction) -> Any:
        if item.opcode in _JUMP_OPCODES:
            return bisect_left(offsets, item.argval)
        return code.co_consts[item.arg or 0] if item.opcode in dis.hasconst else item.argval

    return [(item.opname.replace("LOAD_METHOD", "LOAD_ATTR"), get_argument(item)) for item in instructions]


def describe_code(code: CodeType) -> str:
    """Return a function's normalized source, or else a digest of its bytecode, which depends on Python's version.

    The source is used only if it compiles to `code`, since its file may have been edited after the import.
    """
    linecache.checkcache(code.co_filename)
    digest = _hash_bytecode(code)
    return _index_functions("".join(linecache.getlines(code.co_filename))).get((code.co_qualname, digest), digest)


def _hash_bytecode(code: CodeType) -> str:
    def describe_argument(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _hash_bytecode(value)
        return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)

    parameter_count = code.co_argcount + code.co_kwonlyargcount
    signature = code.co_varnames[:parameter_count], code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return hash_json(signature, [(name, describe_argument(value)) for name, value in list_instructions(code)])


@lru_cache(maxsize=64)
def _index_functions(source: str) -> dict[tuple[str, str], str]:
    """Return the source of each function without docstrings, by its qualified name and the digest of its bytecode."""
    try:
        tree = ast.parse(source)
        module = compile(tree, "<source>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    nodes = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            nodes[node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])].append(node)
            if ast.get_docstring(node) is not None:
                del node.body[0]
        elif isinstance(node, ast.Lambda):
            nodes["<lambda>", node.lineno].append(node)  # type: ignore[arg-type]
    return {
        (code.co_qualname, _hash_bytecode(code)): ast.unparse(matches[0])
        for code in iter_code_objects(module)
        if len(matches := nodes[code.co_name, code.co_firstlineno]) == 1  # two lambdas may share a line
    }


def read_definitions(network: type) -> dict[str, ast.stmt] | None:
    """Return the top-level statements of the class's file that define it and the names it uses, or None if no file."""
    try:
        statements = ast.parse(Path(inspect.getfile(network)).read_bytes()).body
    except (OSError, TypeError, SyntaxError):
        return None
    definitions: dict[str, ast.stmt] = {}
    for statement in statements:
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", statement)]
        nodes = [statement] if hasattr(statement, "name") else [node for t in targets for node in ast.walk(t)]
        if isinstance(statement, ast.ClassDef | ast.FunctionDef | ast.Assign | ast.AnnAssign):
            definitions |= {getattr(node, "name", None) or getattr(node, "id", ""): statement for node in nodes}
    used, pending = {}, [network.__qualname__.partition(".")[0]]
    while pending:
        if (name := pending.pop()) in definitions and name not in used:
            used[name] = definitions[name]
            pending += [node.id for node in ast.walk(definitions[name]) if isinstance(node, ast.Name)]
    return used
