"""The column headers of published datasets. To support another header, add it to `HEADERS`."""

from collections.abc import Mapping
from dataclasses import dataclass

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.tables import Headers, normalize_header
from zsvqa_hf.sources.answers import ANSWER_KEYS
from zsvqa_hf.sources.corpus import SourceRequest

_CONVERSATION_HEADERS = ("conversations.value", "conversations.content", "messages.content")
_REFERENCE_LIST_HEADERS: Headers = [
    "answers_original.raw_answer",
    *(f"answers.{key}" for key in ANSWER_KEYS),
    ("answers", "direct_answers", "gt_answers"),
]
# These headers can have other meanings, so they are used only if the column's values are valid ids or types.
_AMBIGUOUS_ID_HEADERS = ("id", "index")
_SAMPLE_LOG_ID_HEADERS = ("doc.question_id", "doc.qid", "doc_id")  # in DocVQA, `docId` identifies a document instead
_SINGLE_REFERENCE_HEADERS = ("multiple_choice_answer", "gt_answer", "gt", "ground_truth", "target", "label")
# Every further column that could contain the references is read under such a name, to verify that it agrees.
CANDIDATE_COLUMNS = {f"candidate answer {header!r}": header for header in _SINGLE_REFERENCE_HEADERS}
_EMBEDDED_IMAGE_HEADERS = ("image", "img", "images")
_AMBIGUOUS_TYPE_HEADERS = ("types.structural", "content_type", "q_type", "category", "answer_type")
HEADERS: dict[str, Headers] = {
    "question": ["question", "questions", ("text", "query", "prompt", "sent")],
    "answer": [
        *(f"answer.{key}" for key in ANSWER_KEYS),
        "answer",
        "multiple_choice_answer",
        *_REFERENCE_LIST_HEADERS,
        *_SINGLE_REFERENCE_HEADERS[1:],
        *_CONVERSATION_HEADERS,
    ],
    "answers": _REFERENCE_LIST_HEADERS,
    "question_id": ["question_id", "qid", "qid_unique", *_AMBIGUOUS_ID_HEADERS],
    "question_type": ["question_type", "type", *_AMBIGUOUS_TYPE_HEADERS],
    "image_id": ["image_id", "img_id"],
    "image": ["image", "image_path", "image_file", "image_name", "file_name", "img_name", "img_path", "img", "images"],
    "split": ["split"],
}
TEXT_HEADERS = ("question", "caption", "text", "sentence", "query")
# These columns are read only to interpret the others, and are not in the corpus.
_AUXILIARY_HEADERS: dict[str, Headers] = {
    "answer_type": ["answer_type"],
    "speaker": ["conversations.from", "conversations.role", "messages.role"],
}


@dataclass(frozen=True)
class ColumnLayout:
    """The columns that a request requires, and the candidate headers of each."""

    request: SourceRequest

    def __post_init__(self) -> None:
        if unknown := {*self.request.columns, *self.request.ignored_columns} - set(HEADERS):
            raise ZsvqaError(f"There is no column {min(unknown)!r} to map. Choose from {', '.join(HEADERS)}.")
        if "question" in self.request.ignored_columns and self.request.purpose != "score":
            raise ZsvqaError("`columns=` cannot ignore the column 'question', which is required. Name its header.")

    def get_headers(self) -> dict[str, Headers]:
        """Return the candidate headers by canonical column name, with the request's mapping applied."""
        mapping, candidates = self.request.columns, HEADERS | _AUXILIARY_HEADERS
        ignored = self.request.ignored_columns
        if self.request.is_text_only:
            images = ["image", "image_id"] if self.request.purpose == "objects" else []
            candidates = {
                name: candidates[name] for name in ("question_type", "answer_type", "speaker", "split", *images)
            }
            candidates |= {"question": TEXT_HEADERS} | ({} if mapping else {"answer": _CONVERSATION_HEADERS})
        else:
            if not {"answer", "answers"} & mapping.keys() and "answer" not in ignored:
                candidates |= {name: [header] for name, header in CANDIDATE_COLUMNS.items()}
            if self.request.purpose == "score":
                candidates["question_id"] = [*HEADERS["question_id"], *_SAMPLE_LOG_ID_HEADERS]
            if "answer" in ignored:
                candidates["answer"] = _REFERENCE_LIST_HEADERS
            if "answers" in ignored:
                candidates["answer"] = [name for name in candidates["answer"] if name not in _REFERENCE_LIST_HEADERS]
        mapped_headers = set(map(normalize_header, mapping.values()))
        headers = {
            canonical_name: _remove_headers(choices, mapped_headers) for canonical_name, choices in candidates.items()
        }
        headers = {name: choices for name, choices in headers.items() if name not in ignored or name == "answer"}
        if "question_type" in mapping or "question_type" in ignored:
            del headers["answer_type"]
        if references := mapping.get("answers") or mapping.get("answer"):
            headers["answer"] = headers["answers"] = [*(f"{references}.{key}" for key in ANSWER_KEYS), references]
        return headers | {name: [header] for name, header in mapping.items() if not name.startswith("answer")}

    def get_required_columns(self, *, labelled: bool) -> set[str]:
        """Return the columns that a table must have. `labelled` is false for a table that may be a test split."""
        required = set() if self.request.purpose == "score" else {"question"}
        if labelled and not self.request.is_text_only:
            required |= {"answer", *self.request.columns} - {"answers"}
        return required

    def get_ignorable_columns(self) -> set[str]:
        """Return the optional columns whose header is detected rather than mapped."""
        return {"question_id", "question_type", "image_id", "image", "split"} - self.request.columns.keys()

    def get_unused_columns(self, matched_headers: Mapping[str, str], *, may_embed_images: bool) -> set[str]:
        """Return the columns that need not be read, given the header that matched each column."""
        unused = {"question"} if matched_headers.get("answer", "").lower() in _CONVERSATION_HEADERS else {"speaker"}
        if matched_headers.get("answers") == matched_headers.get("answer"):
            unused.add("answers")
        unused |= {name for name in CANDIDATE_COLUMNS if matched_headers.get(name) == matched_headers.get("answer")}
        if self.request.purpose != "score" or not (id_header := matched_headers.get("question_id")):
            return unused
        has_content = "question" in matched_headers and not {"image", "image_id"}.isdisjoint(matched_headers)
        if normalize_header(id_header) == "docid" and has_content and "question_id" not in self.request.columns:
            return unused | {"question_id"}
        # With ids, the question and the image name only verify a join, so they are read if that is cheap and safe.
        image_header = normalize_header(matched_headers.get("image", ""))
        if "image_id" in matched_headers and may_embed_images and image_header in _EMBEDDED_IMAGE_HEADERS:
            unused.add("image")
        is_question = (
            "question" in self.request.columns or normalize_header(matched_headers.get("question", "")) == "question"
        )
        if not (is_question or self.is_ambiguous("question_id", id_header)):
            unused.add("question")
        return unused

    def is_ambiguous(self, canonical_name: str, header: str) -> bool:
        """Return whether `header` was detected automatically and may have another meaning."""
        ambiguous = {"question_id": _AMBIGUOUS_ID_HEADERS, "question_type": _AMBIGUOUS_TYPE_HEADERS}
        candidates = map(normalize_header, ambiguous.get(canonical_name, ()))
        return canonical_name not in self.request.columns and normalize_header(header) in candidates


def _remove_headers(choices: Headers, excluded: set[str]) -> Headers:
    """Remove the normalized headers in `excluded`, which the user has mapped explicitly, from `choices`."""
    return [
        choice if isinstance(choice, str) else tuple(name for name in choice if normalize_header(name) not in excluded)
        for choice in choices
        if not (isinstance(choice, str) and normalize_header(choice) in excluded)
    ]
