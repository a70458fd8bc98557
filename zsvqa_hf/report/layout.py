"""The sections of the report page and their order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from zsvqa_hf.cost import display
from zsvqa_hf.cost.effects import COST_WARNING_CODES
from zsvqa_hf.dataset.audit import Audit, load_current_audit
from zsvqa_hf.dataset.audit_tables import build_rare_words_table, build_splits_table
from zsvqa_hf.errors import format_count
from zsvqa_hf.pages.page import Block, Details, Section, write_page
from zsvqa_hf.pages.tabulate import Cell, Table
from zsvqa_hf.report import accuracy_tables, cost_plots, data_plots, error_tables, paper, plots
from zsvqa_hf.report.exports import Blocks, Exports
from zsvqa_hf.report.gallery import render_gallery
from zsvqa_hf.report.records import Entry, group_by
from zsvqa_hf.report.results import Results
from zsvqa_hf.result_warnings import ResultWarning
from zsvqa_hf.scoring.comparisons import get_signature
from zsvqa_hf.splits import CONFIGS, PAIRED, STANDARD, WORD_FOLD

_MAX_COLUMNS = 8  # of a table that fits the page width


def write_report_files(results: Results, output: Path, tables_directory: Path | None) -> list[ResultWarning]:
    """Write the page to `output` and its tables to `tables_directory`. Return the warnings that the page lists."""
    audit_report = load_current_audit(results.prepared)
    violations = _check_invariants(audit_report)
    warnings = [*violations, *results.warnings]
    exports = Exports(lambda entries: [*violations, *results.list_warnings(entries)], with_pdfs=bool(tables_directory))
    sections = [
        _build_cost_section(results, exports),
        _build_accuracy_section(results, exports),
        _build_error_section(results, exports),
        _build_paper_section(results, audit_report, exports),
        _build_gallery_section(results),
        _build_data_section(results, audit_report, exports),
    ]
    if tables_directory:
        exports.write(tables_directory, previous_page=output)
    write_page(
        output,
        title=f"Zero-shot VQA on {results.prepared.manifest.source.name}",
        subtitle=_format_subtitle(results, audit_report),
        notes=list(map(str, warnings)),
        sections=[section for section in sections if section.blocks],
    )
    return warnings


def _collapse_blocks(parts: Mapping[str, Sequence[Block | str]]) -> Blocks:
    return [Details(summary, blocks) for summary, blocks in parts.items() if blocks]


def _build_cost_section(results: Results, exports: Exports) -> Section:
    title = "The cost of an unseen word"
    if not (effects := results.effects):
        return Section(title, "", [])
    intro = (
        "Each model was trained on equal amounts of data with and without a word, and tested on the same questions. "
        "The cost is the accuracy that it lost without the word."
    )

    def add_table(name: str, table: Table | None) -> Blocks:
        return exports.add_table(name, table, results.cost_entries)

    details = display.build_cost_table(effects, COST_WARNING_CODES)
    chart, titled_svg = cost_plots.draw_cost_chart(results)
    blocks: Blocks = [
        *exports.add_chart("cost", chart, titled_svg),
        *add_table("cost", replace(display.build_cost_table(effects, COST_WARNING_CODES, compact=True), narrow=True)),
        *add_table("unseen_tests", display.build_difference_table(results.differences, "unseen")),
        *exports.add_chart("cost_groups", cost_plots.draw_group_chart(effects)),
    ]
    collapsed = {
        "Counts and p-values": add_table("cost_details", details),
        "The difference in cost between models": add_table(
            "cost_tests", display.build_difference_table(results.differences, "cost")
        ),
    }
    for key, (group_title, *_) in display.GROUPINGS.items():
        collapsed[group_title] = add_table(
            f"cost_{key.replace('per_', 'by_')}", display.build_group_table(effects, key)
        )
    return Section(title, intro, [*blocks, *_collapse_blocks(collapsed)])


def _build_accuracy_section(results: Results, exports: Exports) -> Section:
    entries = results.accuracy_entries
    intro = " ".join(
        f"{name}: {CONFIGS[name].description}." for name in dict.fromkeys(entry.config for entry in entries)
    )
    if not results.costs:
        intro += " Measuring the cost of unseen words requires runs on the word folds."

    def add_type_table(name: str, entries: Sequence[Entry]) -> Blocks:
        """Divide the table between splits, so that each part fits the page width."""
        parts: list[list[Entry]] = []
        for split_entries in group_by(entries, lambda entry: entry.split_label).values():
            parts += (
                [parts.pop() + split_entries]
                if parts and len(parts[-1] + split_entries) <= _MAX_COLUMNS
                else [split_entries]
            )
        part_tables = [accuracy_tables.build_accuracy_table(part) for part in parts]
        return (
            exports.add_table(name, accuracy_tables.build_accuracy_table(entries), entries, part_tables)
            if entries
            else []
        )

    paired = [entry for entry in results.entries if entry.family == PAIRED and not entries[0].is_condition]
    collapsed = {
        "Accuracy for each question type": [
            *add_type_table("table4", entries),
            *exports.add_chart("accuracy_by_type", plots.draw_type_chart(results)),
        ],
        "The gap from standard to zero-shot": exports.add_table(
            "gap", accuracy_tables.build_gap_table(results), entries
        ),
        "Accuracy on the paired configs": add_type_table("accuracy_paired", paired),
        "Validation accuracy, for choosing between variants": exports.add_table(
            "variants", accuracy_tables.build_variants_table(results), results.entries
        ),
    }
    expanded = [
        *exports.add_chart("accuracy", plots.draw_overview_chart(results)),
        *exports.add_table("accuracy", accuracy_tables.build_overview_table(results), entries),
    ]
    return Section("Accuracy", intro, [*expanded, *_collapse_blocks(collapsed)])


def _build_error_section(results: Results, exports: Exports) -> Section:
    """Build the error analysis. Only the first split is expanded."""
    splits: dict[str, Blocks] = {}
    words = exports.add_table(
        "cost_words", error_tables.build_costly_words_table(results.effects), results.cost_entries
    )
    # The cost section has the word folds' breakdown.
    entries_by_split = group_by(
        (entry for entry in results.entries if entry.family != WORD_FOLD), lambda entry: entry.split_label
    )
    for split_label, entries in sorted(
        entries_by_split.items(), key=lambda item: bool(CONFIGS[item[1][0].config].trains_on_held_out_words)
    ):
        name = split_label.replace(" ", "_")
        if blocks := exports.add_table(f"breakdown_{name}", error_tables.build_breakdown_table(entries), entries):
            splits[f"By word category, on {split_label}"] = blocks
        if not (entries[0].is_condition and results.costs):
            words += exports.add_table(f"words_{name}", error_tables.build_weak_words_table(entries), entries)
    expanded = splits.pop(next(iter(splits))) if splits else []
    intro = "Accuracy by the held-out word's location, its occurrence in the training data, and its part of speech."
    return Section(
        "Error analysis", intro, [*expanded, *_collapse_blocks(splits | {"The words with the most errors": words})]
    )


def _build_paper_section(results: Results, audit_report: Audit, exports: Exports) -> Section:
    blocks: Blocks = []
    if results.prepared.manifest.source.full_tdiuc:
        for config, table in paper.build_accuracy_tables(results).items():
            blocks += exports.add_table(f"table4_paper_{config}", table, results.accuracy_entries)
        blocks += _collapse_blocks(
            {
                "Rare words": exports.add_table("table2_paper", paper.build_rare_words_table(audit_report)),
                "The splits": exports.add_table("table3_paper", paper.build_splits_table(audit_report)),
            }
        )
    return Section(
        "Comparison with the paper", "The data is full TDIUC, so the published results are comparable.", blocks
    )


def _build_gallery_section(results: Results) -> Section:
    intro = (
        "A few questions of each type, with the held-out words marked. They are selected by a hash of the question id, "
        "independently of the predictions."
    )
    if any(len(entry.seeds) > 1 for entry in results.entries):
        intro += " The predictions are those of each model's first seed."
    return Section("Held-out questions", intro, [render_gallery(results)])


def _build_data_section(results: Results, audit_report: Audit, exports: Exports) -> Section:
    rare_words = replace(
        build_rare_words_table(audit_report), title="Rare words of each question type", reference="Table 2"
    )
    splits = replace(
        build_splits_table(audit_report), title="The size and composition of each split", reference="Table 3"
    )
    data_charts = data_plots.draw_data_charts(results.prepared)
    types, frequent_words, frequencies = map(exports.add_chart, ("types", "frequent_words", "frequencies"), data_charts)
    collapsed: dict[str, Sequence[Block | str]] = {
        "The splits": [*exports.add_table("table3", splits), *types],
        "Rare and frequent words": [*exports.add_table("table2", rare_words), *frequent_words, *frequencies],
        "Learning curves": exports.add_chart("learning_curves", plots.draw_learning_curves(results)),
        "Settings and signatures": exports.add_table("settings", _build_settings_table(results), results.entries),
    }
    intro = f"All values are computed from this dataset. Table and figure numbers refer to {paper.CITATION}."
    return Section("Data and runs", intro, _collapse_blocks(collapsed))


def _format_subtitle(results: Results, audit_report: Audit) -> str:
    splits = audit_report["configs"][STANDARD]["splits"].values()
    counts = {
        "model": len(results.labels),
        "seed": max(len(entry.seeds) for entry in results.entries),
        "question": sum(split["questions"] for split in splits),
        "type": len({name for split in splits for name in split["types"]}),
    }
    sizes = ", ".join(format_count(count, noun) for noun, count in counts.items())
    return f"How does a model do on words that it never saw in training? {sizes}."


def _check_invariants(audit_report: Audit) -> list[ResultWarning]:
    return [
        ResultWarning(
            "violated_invariant",
            f"The stored rows of {name} violate an invariant: “{invariant['statement']}”. See `zsvqa audit`.",
        )
        for name, config in audit_report["configs"].items()
        for invariant in config["invariants"]
        if not invariant["holds"]
    ]


def _build_settings_table(results: Results) -> Table:
    def build_row(entry: Entry) -> list[Cell]:
        seeds = ", ".join("–" if seed.number is None else str(seed.number) for seed in entry.seeds)
        encoder = Path(entry.seeds[0].settings.get("image_encoder") or "–").name
        best_epochs = ", ".join(str(run.record.best_epoch) for run in entry.runs)
        epochs = f"{best_epochs} of {len(entry.runs[0].record.curve)}" if best_epochs else "–"
        return [entry.label, entry.split_label, encoder, seeds, epochs, get_signature(entry.predictions)]

    header = ["model", "scored on", "image encoder", "seed", "epoch", "signature"]
    return Table("Settings and signatures", header, [build_row(entry) for entry in results.entries])
