"""The text that a spreadsheet displays for a number, a date or a time."""

import re
import zipfile
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from zsvqa_hf.errors import ZsvqaError

# The built-in formats 14 and 22, and the system formats, follow the viewer's regional settings.
_REGIONAL_FORMAT = re.compile(r"^(mm-dd-yy|m/d/yy h:mm)$|\[\$-(F[48]00|x-sys)", re.IGNORECASE)
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_PARAGRAPH = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}p"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


class CellFormatter:
    """Formats the cells of one sheet. XLSX stores number formats, and ODS the text; XLS and XLSB expose neither."""

    def __init__(self, path: Path, sheet_name: str) -> None:
        self.path, self.sheet_name = path, sheet_name

    def format_cell(self, value: Any, row_index: int, column_index: int, *, strict: bool) -> Any:
        """Return the displayed text, or `value` if it has no number format.

        Raises:
            ZsvqaError: If `strict` is set and the displayed text cannot be determined.
        """
        if isinstance(value, str | bool) or self._has_number_formats is False:
            return value
        if self.path.suffix.lower() == ".ods" and (row_index, column_index) in self._ods_texts:
            return self._ods_texts[row_index, column_index]
        if self._has_number_formats and self._sheet:
            text = self._apply_format(value, row_index + 1, column_index + 1)
        else:  # a fraction may be displayed as a percentage or rounded
            text = value if isinstance(value, int | float) and float(value).is_integer() else None
        if text is None and strict:
            from ironcalc import column_name_from_number

            raise ZsvqaError(
                f"{self.path}, cell {column_name_from_number(column_index + 1)}{row_index + 1} of {self.sheet_name!r}: "
                f"the displayed text of the value {value} cannot be determined. Save the sheet as CSV UTF-8."
            )
        return value if text is None else text

    def _apply_format(self, value: Any, row_number: int, column_number: int) -> Any:
        assert self._sheet
        model, sheet_index = self._sheet
        address = (sheet_index, row_number, column_number)
        number_format = model.get_cell_style(*address)["num_fmt"]
        if number_format.lower() in ("general", "@"):
            return value
        if "?/" in number_format or _REGIONAL_FORMAT.search(number_format):  # IronCalc cannot render fractions
            return None
        if isinstance(value, float) and re.fullmatch(r"-?[\d.]{1,11}5", repr(value)):
            # IronCalc rounds a tie to even, and spreadsheets round it away from zero.
            model.update_cell_with_number(*address, value * (1 + 1e-13))
        text = model.get_formatted_cell_value(*address).strip()
        return text if text and not text.startswith("#") else None

    @cached_property
    def _ods_texts(self) -> dict[tuple[int, int], str]:
        """The stored text of each cell that is not a string, by row index and column index."""
        with zipfile.ZipFile(self.path) as archive:
            try:
                tables = ElementTree.fromstring(archive.read("content.xml")).iter(f"{_ODS_TABLE}table")
            except (KeyError, ElementTree.ParseError):
                return {}
        texts, row_end = {}, 0
        table = next(table for table in tables if table.get(f"{_ODS_TABLE}name") == self.sheet_name)
        for row in table.iter(f"{_ODS_TABLE}table-row"):
            row_start, column_end = row_end, 0
            row_end += int(row.get(f"{_ODS_TABLE}number-rows-repeated", 1))
            for cell in row:
                column_start = column_end
                column_end += int(cell.get(f"{_ODS_TABLE}number-columns-repeated", 1))
                if cell.get(_ODS_VALUE_TYPE, "string") != "string" and (line := cell.find(_ODS_PARAGRAPH)) is not None:
                    addresses = product(range(row_start, row_end), range(column_start, column_end))
                    texts.update(dict.fromkeys(addresses, "".join(line.itertext())))
        return texts

    @cached_property
    def _has_number_formats(self) -> bool | None:
        """Whether any cell style has a number format, or None if the file type does not expose them."""
        if not zipfile.is_zipfile(self.path):
            return None
        with zipfile.ZipFile(self.path) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                return None
            styles = archive.read("xl/styles.xml") if "xl/styles.xml" in archive.namelist() else b""
        return bool(re.search(rb"""xf\s[^>]*numFmtId=["'](?!(0|49)["'])""", styles))

    @cached_property
    def _sheet(self) -> tuple[Any, int] | None:
        """The IronCalc model and the sheet's index in it, or None if IronCalc cannot load the file."""
        import ironcalc

        try:
            model = ironcalc.load_from_xlsx(str(self.path), "en", "UTC")
        except ironcalc.WorkbookError:
            return None
        return model, [sheet["name"] for sheet in model.get_worksheets_properties()].index(self.sheet_name)
