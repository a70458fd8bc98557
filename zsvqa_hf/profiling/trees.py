"""Parsing bracketed constituency trees, and storing many as one DAG of their distinct subtrees."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from zsvqa_hf.errors import ZsvqaError

# A tree of n nodes has up to 2**n fragments, and float64 overflows at 2**1024. 200 words give about 400 nodes.
MAX_NODES = 900

# ASCII whitespace only: CoreNLP keeps "1 1/2" one token, with a no-break space.
_TOKEN = re.compile(r"[()]|[^\s()]+", re.ASCII)
_LEAF = -1


class Node(NamedTuple):
    label: str
    children: tuple[str | int, ...]  # a word, or the index of a node in its tree


Tree = list[Node]  # children before their parent, so the root is last


def read_trees(text: str, origin: object) -> Iterator[Tree]:
    """Parse trees such as `(NP (D a) (N dog))`, which may span lines. An unlabelled root gets the label ROOT."""

    def make_error(position: int, reason: str) -> ZsvqaError:
        line = text.count("\n", 0, position) + 1
        return ZsvqaError(f"{origin}, line {line}: {reason}. Write trees such as (NP (D a) (N dog)).")

    tree: Tree = []
    open_nodes: list[list] = []  # each a label, then its children so far
    start = 0
    for match in _TOKEN.finditer(text):
        if (token := match[0]) == "(":
            if not open_nodes:
                start = match.start()
            elif not open_nodes[-1]:
                if len(open_nodes) > 1:
                    raise make_error(match.start(), "a bracket has no label")
                open_nodes[-1].append("ROOT")
            open_nodes.append([])
        elif not open_nodes:
            raise make_error(match.start(), f"{token[:40]!r} is outside any tree")
        elif token != ")":
            open_nodes[-1].append(token)
        elif len(node := open_nodes.pop()) < 2:
            raise make_error(match.start(), "a bracket needs a label and a child")
        else:
            tree.append(Node(node[0], tuple(node[1:])))
            if open_nodes:
                open_nodes[-1].append(len(tree) - 1)
            else:
                yield tree
                tree = []
    if open_nodes:
        raise make_error(start, "the tree that starts here is never closed")


def get_leaves(tree: Tree) -> list[str]:
    words, stack = [], list(reversed(tree[-1].children))
    while stack:
        if isinstance(child := stack.pop(), str):
            words.append(child)
        else:
            stack.extend(reversed(tree[child].children))
    return words


class Forest(NamedTuple):
    """The distinct subtrees of many trees. Those with the same production are contiguous, in order of appearance."""

    nodes: np.ndarray  # the subtrees of each tree, children first; tree t is nodes[tree_starts[t] : tree_starts[t+1]]
    tree_starts: np.ndarray
    children: np.ndarray  # of each subtree, delimited by child_starts; a leaf is -1
    child_starts: np.ndarray
    production_starts: np.ndarray  # for each subtree, the start of the range of subtrees with its production
    production_ends: np.ndarray  # the end of that range
    first_tree: np.ndarray  # for each subtree, the first tree that contains it

    @property
    def size(self) -> int:
        return len(self.tree_starts) - 1

    @classmethod
    def from_trees(cls, trees: Iterable[Tree], *, include_words: bool) -> Self:
        """Build a forest. If `include_words` is false, the POS tags are the leaves."""
        productions: dict[tuple[str, ...], int] = {}
        subtrees: dict[tuple[int, ...], int] = {}  # keyed by production, then children
        nodes, tree_starts = [], [0]
        first_tree: list[int] = []
        for tree_index, tree in enumerate(trees):
            ids: list[int] = []
            for label, children in tree:
                if not include_words and all(isinstance(child, str) for child in children):
                    ids.append(_LEAF)
                    continue
                production = (label, *[child if isinstance(child, str) else tree[child].label for child in children])
                child_ids = [_LEAF if isinstance(child, str) else ids[child] for child in children]
                key = (productions.setdefault(production, len(productions)), *child_ids)
                ids.append(subtrees.setdefault(key, len(subtrees)))
                nodes.append(ids[-1])
            tree_starts.append(len(nodes))
            first_tree += [tree_index] * (len(subtrees) - len(first_tree))

        keys = sorted(subtrees, key=lambda key: key[0])
        order = np.array([subtrees[key] for key in keys], np.int64)
        renumbered = np.append(np.argsort(order), _LEAF).astype(np.int32)
        production_ids = np.array([key[0] for key in keys], np.int64)
        return cls(
            nodes=renumbered[np.array(nodes, np.int64)],
            tree_starts=np.array(tree_starts, np.int64),
            children=renumbered[np.array([child for key in keys for child in key[1:]], np.int64)],
            child_starts=np.cumsum([0, *(len(key) - 1 for key in keys)]),
            production_starts=np.searchsorted(production_ids, production_ids, "left"),
            production_ends=np.searchsorted(production_ids, production_ids, "right"),
            first_tree=np.array(first_tree, np.int64)[order],
        )
