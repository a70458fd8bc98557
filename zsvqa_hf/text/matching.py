"""Answer matching in two steps: extraction, on the prediction alone, and normalization, on both sides.

Exports copy this file, so it imports only the standard library.
"""

import re
import unicodedata
from collections.abc import Callable

ABSURD_ANSWER = "doesnotapply"

_UNITS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
)  # fmt: skip
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_SCALES = ((1_000_000, "million"), (1_000, "thousand"), (100, "hundred"))
# A whitespace-delimited integer. One with a leading zero, such as 007, is an identifier and does not match.
_NUMBER = re.compile(r"(?<!\S)(0|[1-9][0-9]{0,8}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,2})(?:\.0)?(?!\S)")


def format_number_in_words(number: int) -> str:
    """Format `number` as TDIUC does: "five thousand, six hundred and nineteen"."""
    for scale, name in _SCALES:
        if number >= scale:
            head, rest = divmod(number, scale)
            tail = (
                ""
                if not rest
                else f" and {format_number_in_words(rest)}"
                if rest < 100
                else f", {format_number_in_words(rest)}"
            )
            return f"{format_number_in_words(head)} {name}{tail}"
    if number < 20:
        return _UNITS[number]
    return _TENS[number // 10 - 2] + (f"-{_UNITS[number % 10]}" if number % 10 else "")


def _replace_digits_with_words(text: str) -> str:
    return _NUMBER.sub(lambda match: format_number_in_words(int(match[1].replace(",", ""))), text)


# Maps typographic quotes and hyphens to ASCII, and deletes zero-width characters.
_TYPOGRAPHY = str.maketrans("‘’‚‛ʼ′＇´“”„‐‑", "''''''''\"\"\"--", "\u00ad\u200b\u2060\ufeff")


def normalize_default(answer: str) -> str:
    """Normalize case, spacing, curly quotes, a trailing period, digits for number words, and "does not apply".

    Hyphens, inner spaces and other punctuation are kept, because TDIUC's answer key distinguishes "forty nine" from
    "forty-nine", "hot dog" from "hotdog" and "metal?" from "metal".
    """
    if answer.isascii() and answer.isalpha():  # fast path for most answers
        return answer.lower()
    text = " ".join(unicodedata.normalize("NFC", answer.casefold().translate(_TYPOGRAPHY)).split())
    text = _replace_digits_with_words(text.rstrip(". ") or text)
    return ABSURD_ANSWER if text == "does not apply" else text


_VQA_PUNCTUATION = frozenset(';/[]"{}()=+\\_-><@`,?!')
_VQA_CONTRACTIONS = (
    "ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd "
    "he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am might've mightn't mightn't've must've mustn't "
    "needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd "
    "somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's something'd something'd've "
    "something'll that's there'd there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't "
    "we'd've we've weren't what'll what're what's what've when's where'd where's where've who'd who'd've who'll who's "
    "who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'd've y'all'll you'd you'd've you'll "
    "you're you've"
).split()
_VQA_WORDS = {
    **{
        word[:index] + word[index + 1 :]: word
        for word in _VQA_CONTRACTIONS
        for index, character in enumerate(word)
        if character == "'"
    },
    **{word: str(number) for number, word in enumerate(_UNITS[:11])},
    "none": "0",
}


def normalize_vqa(answer: str) -> str:
    """Normalize as VQA's official script does: punctuation, articles, numbers up to ten and missing apostrophes."""
    text = answer.translate(_TYPOGRAPHY).replace("\n", " ").replace("\t", " ").strip()
    # Punctuation becomes a space, but is deleted if it is next to a space or the answer has a number like 1,000.
    has_digit_separator = re.search(r"\d,\d", text)
    punctuation = _VQA_PUNCTUATION.intersection(text)
    replacements = {
        character: "" if has_digit_separator or f"{character} " in text or f" {character}" in text else " "
        for character in punctuation
    }
    words = re.sub(r"\.(?!\d)", "", text.translate(str.maketrans(replacements))).lower().split()
    normalized = " ".join(_VQA_WORDS.get(word, word) for word in words if word not in ("a", "an", "the"))
    # As in that script, answers that normalize to nothing match each other. They do not match an empty answer.
    return normalized or ("the" if text else "")


_REASONING = r"(?:think(?:ing)?|thoughts?|reason(?:ing)?|rationale|analysis|reflection|scratchpad)"
_REASONING_START = re.compile(rf"[<\[◁]\|?(?:begin_of_|\w+:)?{_REASONING}\|?[>\]▷]")
_REASONING_END = re.compile(rf"[<\[◁]\|?(?:/(?:\w+:)?|end_of_){_REASONING}\|?[>\]▷]|<\|channel\|>final|assistantfinal")
_MARKED_ANSWER = re.compile(
    r"<\|?(?:begin_of_)?(?:final[ _-]?)?(?:answer|conclusion|solution|box)\|?>"
    r"((?:[^<]|<(?![/|a-z]))*)"
    r'|\\boxed ?\{(?:\\\w+\{)?([^{}]*)|"(?:final_)?answer" ?: ?("[^"]*"|[\w.]+)'
)
_STYLE_TAG = re.compile(r"</?(?:b|i|u|em|strong|code|span)>")
_SPECIAL_TOKEN = re.compile(r"<(?!unk>)[/|]?[a-z][^<>\s]{0,40}>|\[/?(?:inst|cls|sep|pad|bos|eos|end)\]")
_ROLE_TOKENS = dict.fromkeys(["user", "inst"], "\nuser\n") | dict.fromkeys(["assistant", "/inst"], "\nassistant\n")
_USER = re.compile(r"^(?:user|human)$|\b(?:user|human|question|q|instruction) ?:", re.MULTILINE)
_ASSISTANT = re.compile(r"^(?:assistant|model)$(?!\s*\Z)|\b(?:assistant|gpt|response) ?:", re.MULTILINE)
_ANSWER = re.compile(r"(?:\banswer ?:|(?<=\?\s)a:)(?=\s*\S)")
_ECHOED_QUESTION = re.compile(
    r"^(?:question ?:|q:|answer en )? ?(?:what|which|who|whose|where|when|why|how|is|are|was|were|do|does|did|can|has)"
    r"\b[^?\n]*\?\s+(?:answer [^.\n]*\.\s+)?(?=\S)"
)
# Markdown and LaTeX. The only group is the content of $...$.
_MARKUP = re.compile(
    r'(?<!\d)\*|\*(?!\d)|[_`"{}]|^#+ |^- (?=[a-z])|\\[()\[\]]|\\(?:text|math)\w*'
    r"|\\(?=%)|\$([^$\n]+)\$(?!\d)",
    re.MULTILINE,
)


def _unwrap_completion(completion: str) -> str:
    """Remove reasoning, special tokens, markup, the echoed prompt and any later turns."""
    text = _REASONING_END.split(unicodedata.normalize("NFKC", completion.casefold().translate(_TYPOGRAPHY)))[-1]
    if _REASONING_START.search(text):  # truncated before the answer
        return ""
    text = _STYLE_TAG.sub("", text)
    if marked := _MARKED_ANSWER.findall(text):
        text = "".join(marked[-1])
    text = _remove_markup(_SPECIAL_TOKEN.sub(_replace_special_token, text))
    text = "\n".join(" ".join(line.split()) for line in text.splitlines()).strip().rstrip(". ")
    before, *turns = _USER.split(text, maxsplit=1)
    if turns and 0 < len(before.split()) <= 3 and not before.startswith("system"):  # too short for an instruction
        text = before
    for label in (_ASSISTANT, _ANSWER):
        if match := label.search(text):
            text = _USER.split(text[match.end() :].strip())[0] or text[match.end() :]
    return _ECHOED_QUESTION.sub("", text.strip())


def _remove_markup(text: str) -> str:
    return _MARKUP.sub(lambda match: _remove_markup(match[1]) if match[1] else "", text)


def _replace_special_token(token: re.Match[str]) -> str:
    """Replace a special token with a newline, or with the role's name if it starts a turn."""
    return _ROLE_TOKENS.get(token[0].strip("<|>[]"), "\n")


_OPTION_LABEL = r"(?:option |choice )?(?:[(\[][a-j][)\]][.:]?|[a-e][.):]) "
_LEAD_IN = re.compile(
    rf"^(?:(?:(?:the|my) )?(?:(?:final|short|correct) )?answer is\b ?:?\s*)?(?:{_OPTION_LABEL})?(?=\S)"
)
_SELECTED_OPTION = re.compile(
    r"(?:\A|\b(?:answer|option|choice) is ?:?\s*)(?:option |choice )?[(\[]?([a-z])"
    r"(?:[)\].:]+(?!\S)|$| - |, (?![a-z]\b|or |and ))",
    re.MULTILINE,
)
_YES_OR_NO = re.compile(
    r"(yes|no)(?: ?[,;:!—–]| -|\.(?! ?\d)| (?:there|it|this|that|the|he|she|they|i)\b)"
    r"|(?:in (?:the|this) \w+, )?there(?:'s| is| are) (no) "
)
# A period after an initial or a title, or before a digit, does not end a sentence.
_SENTENCE_END = re.compile(r"\n|[!?] |(?<!\b[a-z])(?<!\b(?:st|mr|ms|dr|mt|jr|vs))(?<!\bmrs)\. (?!\d)")
_IMAGE_PHRASE = re.compile(r"^in (?:the|this) (?:image|picture|photo), | in (?:the|this) (?:image|picture|photo)$")
_SUBJECT = re.compile(r"^(?:(?:it|this|that|there|he|she|they|the(?: \S+){1,4}?) (?:is|are)|(?:it|that)'s|they're) ")
_NUMBER_WORDS = frozenset(map(format_number_in_words, range(100)))
_QUANTITY_WORDS = _NUMBER_WORDS | {"or", "to", "hundred", "thousand", "million", "dozen"}
EXTRACTION_STAGE_COUNT = 4


def extract_answers(completion: str, expects_option: bool = False) -> tuple[str, ...]:
    """Reduce a language model's completion in stages: "The car is **red**.</s>" ends as "red".

    The completion is never searched for the reference, so "red or blue" and "not red" do not become "red".

    Args:
        completion: A prediction.
        expects_option: Whether the reference is an option letter. Then "B. a bridge" ends as "b", else as "a bridge".

    Returns:
        `EXTRACTION_STAGE_COUNT` texts, each derived from the previous: the completion, its content without wrappers,
        the first sentence, and the short answer. A reference may match any, since it may be a sentence itself.
    """
    if completion.isascii() and completion.isalnum() and len(completion) < len("assistantfinal"):
        return (completion,) * EXTRACTION_STAGE_COUNT
    content = _unwrap_completion(completion)
    if expects_option and (options := list(_SELECTED_OPTION.finditer(content))):
        letter, remainder = options[-1][1], content[options[-1].end() :].partition("\n\n")[0]
        # An enumeration or a disjunction of options selects none.
        has_other_option = re.search(rf"\s(?:or \(?[a-z][.):]|\(?{chr(ord(letter) + 1)}[.):]\s+\S)", remainder)
        return completion, content, content, content if has_other_option else letter
    text = _LEAD_IN.sub("", content)
    sentence = _IMAGE_PHRASE.sub("", _SENTENCE_END.split(text, maxsplit=1)[0].rstrip(".!? "))
    if yes_or_no := _YES_OR_NO.match(text):
        return completion, content, sentence, yes_or_no[1] or yes_or_no[2]
    answer = _SUBJECT.sub("", sentence)
    if sentence.startswith(("there is ", "there are ")):
        count, *other_words = _replace_digits_with_words(answer).split(" ")
        answer = count if count in _NUMBER_WORDS and _QUANTITY_WORDS.isdisjoint(other_words) else answer
    return completion, content, sentence, answer


# Punctuation, except a decimal point, an operator between digits, and !=; a percent sign; a decimal's trailing zeros.
# Hyphens, comparisons and other symbols are not listed, because they can be a sign.
_PUNCTUATION = re.compile(r"(?!(?<!\w)\.\d|(?<=\d)[.,:/*]\d|!=)[.,:;!?/*_`\"()\[\]{}—…。]|(?<=\w) ?%")
_TRAILING_ZEROS = re.compile(r"(?<![\d.])(\d+\.\d+?)0+(?![\d.])")
_SYMBOLS = str.maketrans({"−": "-", "–": "-", "'": "", **{symbol: f" {symbol} " for symbol in "<>=≤≥≠+±"}})
_SEPARATORS = re.compile(r"^(?:an?|the) (?=\w\S)|(?<=[a-z])(?:-|,? )(?=[a-z])")
_SYNONYMS = {"doesntapply": ABSURD_ANSWER, "notapplicable": ABSURD_ANSWER}


def normalize_lenient(answer: str) -> str:
    """Normalize as `normalize_default`, and also punctuation, inner spaces, a leading article and number formats.

    Signs, comparisons and all other words are kept: "-5", "O-" and "<5" differ from "5", "O" and ">5".
    """
    text = normalized = normalize_default(answer)
    if not (text.isascii() and text.isalpha()):
        text = _PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text)).translate(_SYMBOLS)
        text = _SEPARATORS.sub("", _replace_digits_with_words(_TRAILING_ZEROS.sub(r"\1", " ".join(text.split()))))
    return _SYNONYMS.get(text, text) or normalized


def compute_min_lenient_length(answer: str) -> int:
    """Return a cheap lower bound of `len(normalize_lenient(answer))`, which drops at most an article and one letter."""
    return sum(map(str.isalpha, answer)) - 4 if answer.isascii() else 0


def is_option_letter(reference: str) -> bool:
    """Return whether `reference` is a single letter, such as "B" or "(b)"."""
    return len(letter := reference.strip("()[]. ")) == 1 and letter.isascii() and letter.isalpha()


_VERB = re.compile(r"\b(?:is|are|was|were|has|have|can|cannot|appears?|seems?|shows?|looks|i|(?:it|there)['’]s)\b")


def is_sentence(completion: str) -> bool:
    """Return whether `completion` is a sentence rather than a short answer. Used for warnings, never for scores."""
    words = len(completion.split())
    return words > 2 and (
        words > 9 or bool(_VERB.search(completion.lower())) or (words > 3 and completion.endswith((".", "!")))
    )


def is_short_answer(answer: str, expects_option: bool) -> bool:
    """Return whether the last stage of extraction is a short answer or, if `expects_option`, a letter."""
    return is_option_letter(answer) if expects_option else not is_sentence(f"{answer}.")


def is_count(answer: str) -> bool:
    return answer.isdecimal() or normalize_default(answer) in _NUMBER_WORDS


def is_wrapped(completion: str) -> bool:
    """Return whether `completion` contains tags, special tokens, a role label or an option letter."""
    text = completion.lower()
    has_wrapper = any(wrapper.search(text) for wrapper in (_SPECIAL_TOKEN, _MARKED_ANSWER, _ASSISTANT, _ANSWER))
    return has_wrapper or bool(re.match(_OPTION_LABEL, text))


def is_truncated_reasoning(completion: str) -> bool:
    return bool(_REASONING_START.search(_REASONING_END.split(completion.lower())[-1]))


NORMALIZERS: dict[str, Callable[[str], str]] = {
    "default": normalize_default,
    "exact": str,
    "lenient": normalize_lenient,
    "vqa": normalize_vqa,
}
