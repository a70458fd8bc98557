"""The `grammar` measure: LanguageTool's matches, except whitespace and letter case, which only reflect formatting."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

import msgspec

from zsvqa_hf.profiling.cache import compute_cached, sample_items
from zsvqa_hf.profiling.client import Client, iter_batches, normalize_whitespace, send_batches
from zsvqa_hf.profiling.results import Grammar
from zsvqa_hf.profiling.texts import TextCorpus
from zsvqa_hf.specs.profiling import ProfileSpec

_SPELLING_RULE = "MORFOLOGIK_RULE"  # the dictionary, which also lacks most names
LANGUAGE = "en-US"
_SEPARATOR = "\n\n"  # always ends a sentence
_MAX_SUGGESTIONS = 5

# Text-level rules would pair a bracket with one in the next text, so they are disabled for batches. A text that they
# can match, because it has a bracket, a quotation mark or a second sentence, is sent in a separate request.
_NEEDS_TEXT_LEVEL_RULES = re.compile(r"""["“”„«»()\[\]{}]|(?<!\w)['‘](?!s\b)|['’](?!\w)|[.?!]\s""")


class RuleMatch(msgspec.Struct, array_like=True):
    rule: str
    category: str
    issue_type: str
    flagged: str
    suggestions: list[str]


def measure_grammar(corpus: TextCorpus, spec: ProfileSpec) -> Grammar:
    """Count the rule matches in a sample of the corpus."""
    server = LanguageTool(spec.languagetool)
    matches_by_text = server.check(
        sample_items(corpus.texts, spec.grammar_sample, spec.seed), label=f"Checking {corpus.name}"
    )
    rules = Counter(match.rule for matches in matches_by_text for match in matches if not _is_formatting(match))
    spelling_count = sum(count for rule, count in rules.items() if rule.startswith(_SPELLING_RULE))
    return {
        "texts": len(matches_by_text),
        "error_types": len(rules),
        "errors_per_text": rules.total() / len(matches_by_text),
        "errors_per_text_without_spelling": (rules.total() - spelling_count) / len(matches_by_text),
        "rules": dict(rules.most_common()),
        "languagetool": server.software.version,
    }


def _is_formatting(match: RuleMatch) -> bool:
    """Return whether `match` concerns only case or spacing, even under another rule: `england` is a spelling match."""
    if match.category == "CASING" or match.issue_type == "whitespace":
        return True
    return _tokenize_casefolded(match.flagged) in map(_tokenize_casefolded, match.suggestions)


def _tokenize_casefolded(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text.casefold())


class _Category(msgspec.Struct):
    id: str


class _Rule(msgspec.Struct, rename="camel"):
    id: str
    category: _Category
    issue_type: str = ""


class _Replacement(msgspec.Struct):
    value: str = ""


class _Match(msgspec.Struct):
    offset: int  # in UTF-16 units, as is the length
    length: int
    rule: _Rule
    replacements: list[_Replacement]


class _Software(msgspec.Struct, rename="camel"):
    version: str
    build_date: str | None = None
    premium: bool = False


class _CheckResponse(msgspec.Struct):
    software: _Software
    matches: list[_Match]


class LanguageTool(Client):
    product = "LanguageTool"
    server_name = "languagetool"

    def __init__(self, url: str | None) -> None:
        super().__init__(url)
        self.url = re.sub(r"/v2(/check)?$", "", self.url)
        self.software = self._request("Hello.", mode="all").software

    def check(self, texts: Sequence[str], *, label: str = "Checking") -> list[list[RuleMatch]]:
        """Return the rule matches in each text."""
        return compute_cached(
            [normalize_whitespace(text) for text in texts],
            lambda uncached: send_batches(_iter_check_batches(uncached), self._check_batch),
            fingerprint=[self.product, LANGUAGE, self.software],
            schema=list[RuleMatch],
            label=label,
        )

    def _check_batch(self, texts: list[str]) -> list[list[RuleMatch]]:
        joined = _SEPARATOR.join(texts)
        encoded = joined.encode("utf-16-le")
        end_offsets = list(accumulate(len((text + _SEPARATOR).encode("utf-16-le")) // 2 for text in texts))
        mode = "all" if _NEEDS_TEXT_LEVEL_RULES.search(texts[0]) else "allButTextLevelOnly"
        matches_by_text: list[list[RuleMatch]] = [[] for _ in texts]
        for match in self._request(joined, mode=mode).matches:
            flagged = encoded[2 * match.offset : 2 * (match.offset + match.length)].decode("utf-16-le", "replace")
            suggestions = [replacement.value for replacement in match.replacements[:_MAX_SUGGESTIONS]]
            rule_match = RuleMatch(match.rule.id, match.rule.category.id, match.rule.issue_type, flagged, suggestions)
            matches_by_text[bisect_right(end_offsets, match.offset)].append(rule_match)
        return matches_by_text

    def _request(self, text: str, *, mode: str) -> _CheckResponse:
        return self.post("/v2/check", _CheckResponse, data={"text": text, "language": LANGUAGE, "mode": mode})


def _iter_check_batches(texts: list[str]) -> Iterator[list[str]]:
    yield from iter_batches(text for text in texts if not _NEEDS_TEXT_LEVEL_RULES.search(text))
    yield from ([text] for text in texts if _NEEDS_TEXT_LEVEL_RULES.search(text))
