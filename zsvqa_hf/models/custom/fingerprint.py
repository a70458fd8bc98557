"""The digest by which a run records the user's class."""

import __future__

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.models.custom.object_graph import ObjectGraph
from zsvqa_hf.models.custom.source import read_definitions


class CodeFingerprint(NamedTuple):
    """The digests of a class.

    Attributes:
        source_digest: Of the statements that the class uses from its own file; empty without a file. Release 0.2.0
            recorded this one for every class.
        graph_digest: Of everything that the live class can reach.
        is_self_contained: Those statements alone determine the class.
        opaque_values: Descriptions of what neither digest covers.
    """

    source_digest: str
    graph_digest: str
    is_self_contained: bool
    opaque_values: list[str]

    @property
    def digest(self) -> str:
        """The digest that a new run records. Where it suffices, it is the one that stored runs have too."""
        return self.source_digest if self.is_self_contained else self.graph_digest


def compute_code_fingerprint(network: type) -> CodeFingerprint:
    """Hash `network` and what it uses, ignoring comments, formatting and installed libraries."""
    graph, definitions = ObjectGraph(network), read_definitions(network)
    if definitions is None:
        return CodeFingerprint("", graph.digest, False, graph.opaque_values)
    source_digest = hash_json({name: ast.unparse(statement) for name, statement in definitions.items()})
    statements = sorted(set(definitions.values()), key=lambda statement: statement.lineno)
    is_self_contained = _is_self_contained(network, graph, statements)
    return CodeFingerprint(source_digest, graph.digest, is_self_contained, graph.opaque_values)


def _is_self_contained(network: type, graph: ObjectGraph, statements: list[ast.stmt]) -> bool:
    """Return whether executing only `statements`, beside the file's library imports, creates an equal class."""
    module = sys.modules[network.__module__]
    nodes = [node for statement in statements for node in _iter_executed_nodes(statement)]
    if (
        graph.opaque_values
        or graph.reads_environment
        or any(isinstance(node, ast.Call | ast.Subscript) for node in nodes)  # may have side effects or read inputs
        or any(_get_module_name(definition) != module.__name__ for definition in graph.definitions)
    ):
        return False
    namespace: dict[str, Any] = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, ModuleType | type | FunctionType | type(len))
        and (isinstance(value, ModuleType) or value.__name__ == name)
        and not graph.is_definition(value)
    } | {"__name__": module.__name__}
    with suppress(Exception):  # the statements need another name
        flags = __future__.annotations.compiler_flag
        exec(compile(ast.Module(statements, []), str(module.__file__), "exec", flags), namespace)
        return ObjectGraph(namespace[network.__qualname__]).digest == graph.digest
    return False


def _get_module_name(definition: Any) -> str | None:
    if isinstance(definition, FunctionType):
        return definition.__globals__.get("__name__")
    return definition.__module__ if isinstance(definition, type) else None


def _iter_executed_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that a definition evaluates immediately: all except function bodies and annotations."""
    yield node
    for name, value in ast.iter_fields(node):
        is_function_body = name == "body" and isinstance(node, ast.FunctionDef | ast.Lambda)
        if not is_function_body and name not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _iter_executed_nodes(child)
