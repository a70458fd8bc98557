import pytest

from zsvqa_hf.vlm.prompting import DEFAULT_PROMPT, derive_prompt

WORD_PROMPT = "Question: {question}\nAnswer with a single word."
PHRASE_PROMPT = "Question: {question}\nAnswer with a single word or a short phrase."


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["yes", "no"], WORD_PROMPT),
        ([], WORD_PROMPT),
        (["doesnotapply", "teddy bear", *["yes"] * 18], DEFAULT_PROMPT),
        (["Does not apply.", "red"], DEFAULT_PROMPT),
        (["left lung", "left lung", *["yes"] * 18], PHRASE_PROMPT),
        (["doesnotapply", "left lung"], DEFAULT_PROMPT.replace(WORD_PROMPT, PHRASE_PROMPT)),
    ],
)
def test_prompt_is_derived_from_training_answers(answers, expected):
    assert derive_prompt(answers) == expected
