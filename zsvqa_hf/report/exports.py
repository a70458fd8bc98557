"""The tables and charts of a report as files: download links on the page, and the `tables` directory."""

import base64
import hashlib
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from markupsafe import Markup

from zsvqa_hf.io.files import lock_output_directory, write_bytes
from zsvqa_hf.io.records import read_json, write_json
from zsvqa_hf.pages.charts import Chart
from zsvqa_hf.pages.page import Block
from zsvqa_hf.pages.tabulate import Table
from zsvqa_hf.report.records import Entry
from zsvqa_hf.result_warnings import ResultWarning

logger = logging.getLogger(__name__)

Blocks = list[Block | str]

_FORMATS = {"md": ("Markdown", Table.to_markdown), "tex": ("LaTeX", Table.to_latex), "csv": ("CSV", Table.to_csv)}
_LINK = Markup('<a download="{}" href="data:application/octet-stream;base64,{}">{}</a>')
_LINK_PATTERN = re.compile(r'<a download="([^"]+)" href="data:application/octet-stream;base64,([^"]*)">')
_DIGESTS_NAME = ".digests.json"  # of the files that the last report wrote


@dataclass
class Exports:
    """The files of a page's tables and charts, by name."""

    # A table's files repeat the warnings about its entries, since they are shared without the page.
    list_warnings: Callable[[Sequence[Entry]], list[ResultWarning]]
    with_pdfs: bool
    files: dict[str, bytes] = field(default_factory=dict)

    def add_files(self, files: Mapping[str, tuple[str, bytes]]) -> Markup:
        """Register `files`, each a format name and its content, and return their download links."""
        self.files |= {name: data for name, (_, data) in files.items()}
        links = [
            _LINK.format(name, base64.b64encode(data).decode(), format_name)
            for name, (format_name, data) in files.items()
        ]
        return Markup('<p class="downloads">Save as {}</p>').format(Markup(" · ").join(links))

    def add_chart(self, name: str, chart: Chart | None, svg: bytes | None = None) -> Blocks:
        """Register the PDF of `chart`, and `svg` if provided. Return the chart and its download links."""
        if chart is None:
            return []
        files = {f"{name}.svg": ("SVG", svg)} if svg else {}
        if self.with_pdfs and chart.render_pdf:
            files[f"{name}.pdf"] = "PDF", chart.render_pdf()
        return [chart, self.add_files(files)] if files else [chart]

    def add_table(
        self, name: str, table: Table | None, entries: Sequence[Entry] = (), parts: Sequence[Table] = ()
    ) -> Blocks:
        """Register `table`, about `entries`, in every format. Return it or its `parts`, and its download links."""
        if table is None:
            return []
        annotated = replace(table, notes=[*table.notes, *map(str, self.list_warnings(entries))], label=name)
        files = {
            f"{name}.{suffix}": (format_name, serialize(annotated).encode())
            for suffix, (format_name, serialize) in _FORMATS.items()
        }
        return [*(parts or [table]), self.add_files(files)]

    def write(self, directory: Path, previous_page: Path) -> None:
        """Write the files, and delete an earlier report's others. A file that the user added or edited is kept."""
        with lock_output_directory(directory, "tables"):
            recorded = _read_digests(directory, previous_page)
            existing = {path.name: _hash_bytes(path.read_bytes()) for path in directory.glob("[!.]*") if path.is_file()}
            unchanged = {name for name, digest in existing.items() if digest in recorded.get(name, ())}
            files = {}
            for name, data in self.files.items():
                target = Path(name)
                while (directory / target).exists() and not (
                    target.name in unchanged or existing.get(target.name) == _hash_bytes(data)
                ):
                    target = target.with_suffix(f".new{target.suffix}")
                if target.name != name:
                    logger.warning("%s was edited or added, and is kept. The new one is %s.", directory / name, target)
                files[target.name] = data
            digests = {name: [_hash_bytes(data)] for name, data in files.items()}
            # Both versions are recorded while the files change, in case of an interruption.
            write_json(directory / _DIGESTS_NAME, digests | {n: [existing[n], *digests.get(n, ())] for n in unchanged})
            for name, data in files.items():
                write_bytes(directory / name, data, sync=False)
            for name in unchanged - files.keys():
                (directory / name).unlink()
            write_json(directory / _DIGESTS_NAME, digests)


def _read_digests(directory: Path, page: Path) -> dict[str, list[str]]:
    """Return the digests of an earlier report's files. Release 0.2 recorded none, but its page embeds every file."""
    if (directory / _DIGESTS_NAME).is_file():
        return read_json(directory / _DIGESTS_NAME, dict[str, list[str]], hint="Remove it.")
    links = _LINK_PATTERN.findall(page.read_text("utf-8", "replace")) if page.is_file() else []
    return {name: [_hash_bytes(base64.b64decode(data))] for name, data in links}


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
