"""The report of runs and predictions files: one HTML page, its tables as files, and a summary for the terminal."""

from collections.abc import Sequence

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.io.files import StrPath, check_output_directory, to_path, to_paths
from zsvqa_hf.pages.page import check_page_path
from zsvqa_hf.report.loading import load_results
from zsvqa_hf.report.summary import format_compact_summary, format_full_summary
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.scoring import ReportSpec


@accept_fields(ReportSpec)
def write_report(spec: ReportSpec) -> str:
    """Score runs and predictions files, and write the results as one self-contained HTML page.

    Returns:
        A compact summary: a table with each model's A-MPT and cost of an unseen word, a legend, and the warnings.

    Raises:
        ZsvqaError: A run or file does not match the dataset, or an output would overwrite an unrelated file.
    """
    from zsvqa_hf.report.layout import write_report_files  # imports matplotlib

    page_path = to_path(spec.output)
    tables_directory = to_path(spec.tables) if spec.tables else None
    check_page_path(page_path)
    if tables_directory:
        check_output_directory(tables_directory, "tables")
    results = load_results(Prepared.open(spec.prepared), to_paths(spec.runs), spec)
    warnings = write_report_files(results, page_path, tables_directory)
    return format_compact_summary(results, warnings)


def summary_text(prepared: StrPath | Prepared, runs: StrPath | Sequence[StrPath]) -> str:
    """Format the full text tables, without writing a page.

    Args:
        prepared: The prepared dataset, or its directory.
        runs: Run directories and predictions files.

    Returns:
        Each model's cost of an unseen word, its accuracy per question type on each config, and all warnings.

    Raises:
        ZsvqaError: `runs` is empty, or a run or file does not match the dataset.
    """
    return format_full_summary(load_results(Prepared.open(prepared), to_paths(runs)))
