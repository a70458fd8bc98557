"""Formatting profiles as tables, for the terminal and the HTML page."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

from zsvqa_hf.errors import format_examples
from zsvqa_hf.pages.tabulate import Cell, Estimate, Table
from zsvqa_hf.pages.terminal import wrap
from zsvqa_hf.profiling.results import Grammar, Profile

_MAX_CORPORA_FOR_ALL_PAIRS = 6
_LEAF_TITLES = {"words": "Words as leaves", "tags": "Tags as leaves"}


def format_profiles(profiles: Sequence[Profile]) -> str:
    """Format the tables and messages for the terminal."""
    tables = [
        build_overview_table(profiles),
        build_syntax_test_table(profiles),
        build_object_frequency_table(profiles, 10),
        build_object_test_table(profiles),
    ]
    return "\n\n".join([*(table.to_text() for table in tables if table), *map(wrap, list_messages(profiles))])


def list_messages(profiles: Sequence[Profile]) -> list[str]:
    """List the corpora's notes, then each skipped measure with its reason."""
    names_by_reason = defaultdict(list)
    for profile in profiles:
        for measure, reason in profile["left_out"].items():
            names_by_reason[measure, reason].append(profile["name"])
    left_out = [
        f"Left out: {measure}{'' if len(names) == len(profiles) else f' (for {format_examples(names)})'}. {reason}"
        for (measure, reason), names in names_by_reason.items()
    ]
    return [*dict.fromkeys(note for profile in profiles for note in profile["notes"]), *left_out]


def build_overview_table(profiles: Sequence[Profile]) -> Table:
    """Build the equivalent of Yu and Sun's Tables 2 and 5."""
    settings = profiles[0]["settings"]
    rows: list[list[Cell]] = [["Texts", *(profile["texts"] for profile in profiles)]]
    rules, notes = [], []

    def add_section(key: str, note: str, cells: dict[str, Callable[[Any], Cell]]) -> None:
        results = [_collect_results(profiles, key).get(profile["name"]) for profile in profiles]
        if any(results):
            rules.append(len(rows))
            notes.append(note)
            rows.extend(
                [label, *(get_cell(result) if result else None for result in results)]
                for label, get_cell in cells.items()
            )

    add_section(
        "tokens",
        f"STTR: lower-cased types per 100 tokens, in chunks of {settings['chunk_size']:,}. Higher is more varied.",
        {
            "Mean length": lambda words: words["mean_length"],
            "Tokens": lambda words: words["tokens"],
            "Token types": lambda words: words["types"],
            "STTR": lambda words: words["sttr"],
        },
    )
    add_section(
        "depth",
        "Depth: of the distinct nouns in WordNet. Higher is more specific.",
        {"Noun depth": lambda depth: depth["mean"], "Noun depth, stemmed": lambda depth: depth["stemmed_mean"]},
    )
    add_section(
        "syntax",
        f"Similarity: mean ± standard deviation over all pairs of trees, at decay {settings['decay']:g}, with words "
        "or POS tags as leaves. Lower is more varied."
        + (" At decay 1 it reflects length more than syntax." if settings["decay"] == 1 else ""),
        {
            "Trees": lambda syntax: syntax["trees"],
            "Similarity, words": lambda syntax: "{mean:.4f} ± {deviation:.4f}".format_map(syntax["words"]),
            "Similarity, tags": lambda syntax: "{mean:.4f} ± {deviation:.4f}".format_map(syntax["tags"]),
        },
    )
    add_section(
        "grammar",
        "Errors: LanguageTool's matches, except whitespace and letter case. Its spelling rule also flags rare names.",
        {
            "Texts checked": lambda grammar: grammar["texts"],
            "Error types": lambda grammar: grammar["error_types"],
            "Errors per text": lambda grammar: grammar["errors_per_text"],
            "Without spelling": lambda grammar: grammar["errors_per_text_without_spelling"],
        },
    )
    add_section(
        "objects",
        f"Objects: detected in an image ({settings['detector']}, score {settings['min_score']:g} or more) and named in "
        "its texts.",
        {
            "Images": lambda objects: objects["images"],
            "Objects": lambda objects: sum(objects["counts"].values()),
            "Object classes": lambda objects: len(objects["counts"]),
        },
    )
    return Table(
        "Language profile", ["", *(profile["name"] for profile in profiles)], rows, rules=rules, notes=notes, digits=3
    )


def build_syntax_test_table(profiles: Sequence[Profile]) -> Table | None:
    rows = []
    for label, syntax, other in _iter_pairs(profiles, "syntax"):
        row: list[Cell] = [label]
        for leaves in _LEAF_TITLES:
            test = syntax[leaves]["against"][other]
            low, high = test["interval"]
            row += [Estimate(test["difference"], low, high, signed=True), _format_p_value(test["p"])]
        rows.append(row)
    note = (
        "p is from Yu and Sun's t-test. It wrongly treats pairs as independent, so nearly any "
        "difference is significant. Use the 95% interval, which resamples sentences."
    )
    header = ["", *["difference", "p"] * len(_LEAF_TITLES)]
    groups = ["", *(name for name in _LEAF_TITLES.values() for _ in range(2))]
    return Table("Differences in tree similarity", header, rows, groups, notes=[note], digits=4) if rows else None


def build_object_frequency_table(profiles: Sequence[Profile], limit: int) -> Table | None:
    return _build_ranking_table(
        profiles,
        "objects",
        lambda objects: objects["frequencies"],
        limit,
        "Most frequent objects, by relative frequency",
    )


def build_error_rate_table(profiles: Sequence[Profile], limit: int) -> Table | None:
    def compute_rates(grammar: Grammar) -> dict[str, float]:
        return {rule: 1000 * count / grammar["texts"] for rule, count in grammar["rules"].items()}

    return _build_ranking_table(
        profiles, "grammar", compute_rates, limit, "Most frequent rules, in errors per 1,000 texts", digits=1
    )


def build_object_test_table(profiles: Sequence[Profile]) -> Table | None:
    """Build the equivalent of Yu and Sun's Table 4."""
    rows: list[list[Cell]] = []
    for label, objects, other in _iter_pairs(profiles, "objects"):
        test = objects["against"][other]
        rows.append([label, len(objects["common"]), _format_p_value(test["p"]), test["distance"]])
    note = (
        "p is from Yu and Sun's paired t-test on the frequencies of the common objects. Positive and negative "
        "differences cancel, so a high p does not show similarity. The total variation distance ranges from 0 (equal "
        "frequencies) to 1 (no object in common); small samples inflate it."
    )
    header = ["", "common objects", "p", "distance"]
    return Table("Differences in objects", header, rows, notes=[note], digits=3) if rows else None


def _build_ranking_table(
    profiles: Sequence[Profile],
    key: str,
    get_values: Callable[[Any], dict[str, float]],
    limit: int,
    title: str,
    digits: int = 3,
) -> Table | None:
    columns = {name: get_values(result) for name, result in _collect_results(profiles, key).items()}
    names = {name for column in columns.values() for name in column}
    ranked = sorted(names, key=lambda name: (-sum(column.get(name, 0) for column in columns.values()), name))
    rows: list[list[Cell]] = [
        [name, *(column.get(name, 0.0) for column in columns.values())] for name in ranked[:limit]
    ]
    return Table(title, ["", *columns], rows, digits=digits) if rows else None


def _collect_results(profiles: Sequence[Any], key: str) -> dict[str, Any]:
    """Return a measure's results by corpus name. For `tokens`, the result is the profile itself."""
    return {profile["name"]: profile if key == "tokens" else profile[key] for profile in profiles if profile[key]}


def _iter_pairs(profiles: Sequence[Profile], key: str) -> Iterator[tuple[str, Any, str]]:
    """Yield each pair's label, first result and second name. Many corpora are compared with the first one only."""
    results = _collect_results(profiles, key)
    for first, second in combinations(results, 2):
        if len(results) <= _MAX_CORPORA_FOR_ALL_PAIRS or first == next(iter(results)):
            yield f"{first} − {second}", results[first], second


def _format_p_value(p: float | None) -> str | None:
    return None if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}"
