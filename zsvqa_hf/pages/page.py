"""A self-contained HTML page, with no external resources."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from zsvqa_hf.io.files import reject_foreign_file, write_bytes
from zsvqa_hf.version import __version__

_SIGNATURE = b'<meta name="generator" content="zsvqa-hf'


class Block(Protocol):
    def to_html(self) -> str: ...


@dataclass(frozen=True)
class Section:
    """A heading, a paragraph, then tables, charts and further paragraphs. A string is escaped unless it is Markup."""

    title: str
    intro: str
    blocks: Sequence[Block | str]


@dataclass(frozen=True)
class Details:
    """Blocks that are collapsed until the reader expands them."""

    summary: str
    blocks: Sequence[Block | str]

    def to_html(self) -> str:
        template = Markup("<details><summary>{}</summary>{}</details>")
        return template.format(self.summary, _render_blocks(self.blocks))


def _render_blocks(blocks: Sequence[Block | str]) -> Markup:
    def render_block(block: Block | str) -> Markup:
        if isinstance(block, str):
            return block if isinstance(block, Markup) else Markup('<p class="intro">{}</p>').format(block)
        return Markup(block.to_html())

    return Markup("\n").join(map(render_block, blocks))


def render_template(package: str, template: str, **values: Any) -> Markup:
    """Render `template` from the `templates` directory of `package`, escaping `values`."""
    return Markup(_get_environment(package).get_template(template).render(values))


def check_page_path(path: Path) -> None:
    """Check that a page can be written to `path`, before any expensive work.

    Raises:
        ZsvqaError: `path` is an existing file that this package did not write.
    """
    reject_foreign_file(path, _SIGNATURE)


def write_page(
    path: Path, *, title: str, sections: Sequence[Section], subtitle: str = "", notes: Sequence[str] = ()
) -> None:
    """Write a page atomically.

    Args:
        path: The HTML file.
        title: The main heading.
        sections: The content, in order.
        subtitle: The line below the heading.
        notes: The warnings, displayed above the first section.

    Raises:
        ZsvqaError: `path` is an existing file that this package did not write.
    """
    check_page_path(path)
    page = render_template(
        "zsvqa_hf.pages",
        "page.html",
        title=title,
        subtitle=subtitle,
        notes=notes,
        sections=sections,
        version=__version__,
        render_blocks=_render_blocks,
    )
    write_bytes(path, str(page).encode(errors="replace"))


@cache
def _get_environment(package: str) -> Environment:
    return Environment(
        loader=PackageLoader(package), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
