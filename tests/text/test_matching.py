import csv
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import get_shared_path

import zsvqa_hf
from zsvqa_hf.text.matching import NORMALIZERS, format_number_in_words, normalize_default

EXACT, DEFAULT, LENIENT, NEVER = range(4)


def is_match(prediction, reference, matching):
    return zsvqa_hf.score([prediction], [reference], ["type"], matching=matching)["accuracy"] == 100


@pytest.mark.parametrize(
    ("prediction", "reference", "first_mode_to_match"),
    [
        ("black", "black", EXACT),
        ("Black.", "black", DEFAULT),
        ("  teddy \t bear\n", "teddy bear", DEFAULT),
        ("2", "two", DEFAULT),
        ("0", "zero", DEFAULT),
        ("49.", "forty-nine", DEFAULT),
        ("1058", "one thousand and fifty-eight", DEFAULT),
        ("31,193", "thirty-one thousand, one hundred and ninety-three", DEFAULT),
        ("2 dogs", "two dogs", DEFAULT),
        ("Does not apply.", "doesnotapply", DEFAULT),
        ("A.", "a", DEFAULT),
        ("cafe\u0301", "café", DEFAULT),
        ("forty nine", "forty-nine", LENIENT),
        ("hotdog", "hot dog", LENIENT),
        ("A dog.", "dog", LENIENT),
        ("The car is **red**.", "red", LENIENT),
        ("The color of the bus is blue", "blue", LENIENT),
        ("It's an elephant!", "elephant", LENIENT),
        ("Answer: 3", "three", LENIENT),
        ('The answer is "tennis".', "tennis", LENIENT),
        ("Yes, there is a dog.", "yes", LENIENT),
        ("No. The room is empty.", "no", LENIENT),
        ("There are 2 dogs in the image.", "two", LENIENT),
        ("Kitchen. I can see a stove.", "kitchen", LENIENT),
        ("Kitchen\nI can see a stove.", "kitchen", LENIENT),
        ("Doesn’t apply", "doesnotapply", LENIENT),
        ("The answer is A.", "a", LENIENT),
        ("2.0", "two", DEFAULT),
        ("boy’s", "boy's", DEFAULT),
        ("oʼclock", "o'clock", DEFAULT),
        ("“stop”", '"stop"', DEFAULT),
        ("t\u2011shirt\u200b", "t-shirt", DEFAULT),
        ("<think>\nIt may be blue.\n</think>\n\nred", "red", LENIENT),
        ("Blue, or so.</think>red", "red", LENIENT),
        ("[THINK]blue[/THINK]red", "red", LENIENT),
        ("<reasoning>Answer: blue</reasoning> The answer is red.", "red", LENIENT),
        ("<think>Count.</think>\n<answer> 3 </answer>", "three", LENIENT),
        ("I looked. <ANSWER>red", "red", LENIENT),
        ("<SUMMARY>A car.</SUMMARY><CONCLUSION>Red.</CONCLUSION>", "red", LENIENT),
        ("It is <|begin_of_box|>red<|end_of_box|>.", "red", LENIENT),
        ("<|channel|>analysis<|message|>blue<|end|><|start|>assistant<|channel|>final<|message|>red", "red", LENIENT),
        ("So it is $\\boxed{\\text{red}}$.", "red", LENIENT),
        ('```json\n{"answer": "red", "confidence": 0.9}\n```', "red", LENIENT),
        ("It looks warm.\n**Final Answer:** red", "red", LENIENT),
        ("The car is <b>red</b>", "red", LENIENT),
        ("<pad> goat</s><pad>", "goat", LENIENT),
        ("goat.<|im_end|>\n<|endoftext|>", "goat", LENIENT),
        ("goat<end_of_utterance>", "goat", LENIENT),
        ("goat<｜end▁of▁sentence｜>", "goat", LENIENT),
        ("[CLS] goat [SEP]", "goat", LENIENT),
        ("Question: what is it? Short answer: goat", "goat", LENIENT),
        ("Q: What is it? A: goat", "goat", LENIENT),
        ("A chat between a user and an AI. USER: <image>\nIs it a cat? ASSISTANT: goat</s>", "goat", LENIENT),
        ("[INST] <image>\nWhat is it? [/INST] goat", "goat", LENIENT),
        ("system\nYou are a helpful assistant.\nuser\nWhat is it?\nassistant\ngoat", "goat", LENIENT),
        ("<|user|>What is it?<|end|><|assistant|>goat<|end|>", "goat", LENIENT),
        ("<start_of_turn>user\nWhat is it?<end_of_turn>\n<start_of_turn>model\ngoat", "goat", LENIENT),
        ("User: What is it? Give a short answer: one word.\nAssistant: Goat.", "goat", LENIENT),
        ("What is it?\nAnswer the question using a single word or phrase.\ngoat", "goat", LENIENT),
        ("goat\nQuestion: And that? Answer: sheep", "goat", LENIENT),
        ("USER: What is it? ASSISTANT: goat USER: And that? ASSISTANT: sheep", "goat", LENIENT),
        ("(B) green", "green", LENIENT),
        ("Answer: C. green", "green", LENIENT),
        ("Yes there is", "yes", LENIENT),
        ("There is no goat in the image.", "no", LENIENT),
        ("B. a wooden bridge", "B", LENIENT),
        ("(C) two kettles", "C", LENIENT),
        ("D: green", "(D)", LENIENT),
        ("A. 14", "A", LENIENT),
        ("A. John F. Kennedy", "A", LENIENT),
        ("Option B", "B", LENIENT),
        ("The bars differ. The correct answer is (C) the third.", "C", LENIENT),
        *(
            (f"The bars differ. The third is tallest.\n\n{line}", "C", LENIENT)
            for line in (
                "**Answer: C**",
                "**Answer:** C",
                r"Answer: \( C \)",
                r"\[ \text{Answer: C} \]",
                "Answer: $C$",
                "Answer: C. the third bar",
            )
        ),
        ("12%", "12", LENIENT),
        ("40 %", "40", LENIENT),
        ("1.50", "1.5", LENIENT),
        ("< 20", "<20", LENIENT),
        ("−5", "-5", LENIENT),
        ("The value is -5.", "-5", LENIENT),
        ("Answer: The left lung is larger. It is clear.", "The left lung is larger", LENIENT),
        ("A. B", "B", NEVER),
        ("a bridge", "A", NEVER),
        ("A or B", "A", NEVER),
        ("A, B", "A", NEVER),
        ("(A) green (B) red", "A", NEVER),
        ("(B) green or (D) red", "B", NEVER),
        ("The right lung is larger", "The left lung is larger", NEVER),
        ("There is no tumor", "There is no fracture", NEVER),
        ("Yes, on the left", "Yes, on the right", NEVER),
        (">5", "<5", NEVER),
        (">5", "5", NEVER),
        ("≤ 5", "≥ 5", NEVER),
        ("x != 5", "x = 5", NEVER),
        ("O-", "O", NEVER),
        ("O-", "O+", NEVER),
        ("-x", "x", NEVER),
        ("–5", "5", NEVER),
        ("-$5", "$5", NEVER),
        ("2*3", "23", NEVER),
        ("150", "15", NEVER),
        ("goat</s>", "goats", NEVER),
        ("<think>red", "red", NEVER),
        ("<think>red</think>", "red", NEVER),
        ("<think>red</think>blue", "red", NEVER),
        ("<answer>red or blue</answer>", "red", NEVER),
        ("Question: is it red? Answer:", "red", NEVER),
        ("(A) green (B) red", "green", NEVER),
        ("model", "assistant", NEVER),
        ("model t", "t", NEVER),
        ("user manual", "manual", NEVER),
        ("none", "zero", NEVER),
        ("none", "0", NEVER),
        ("no one", "none", NEVER),
        ("a", "", NEVER),
        ("a", "the", NEVER),
        ("a", "an", NEVER),
        (".", "", NEVER),
        ("?", "!", NEVER),
        ("vitamin a", "vitamin", NEVER),
        ("007", "7", NEVER),
        ("3.5", "35", NEVER),
        ("10:30", "1030", NEVER),
        ("-5", "5", NEVER),
        ("1 2", "12", NEVER),
        ("c++", "c", NEVER),
        ("St. Louis", "St. Paul", NEVER),
        ("no smoking", "no", NEVER),
        ("No. 5", "no", NEVER),
        ("not red", "red", NEVER),
        ("The car is not red.", "red", NEVER),
        ("red or blue", "red", NEVER),
        ("red, blue", "red", NEVER),
        ("There are two or three dogs", "two", NEVER),
        ("There are twenty one dogs", "twenty", NEVER),
        ("There is a dog", "one", NEVER),
    ],
)
def test_modes_are_increasingly_lenient_and_symmetric_without_extraction(prediction, reference, first_mode_to_match):
    for level, matching in enumerate(["exact", "default", "lenient"]):
        assert is_match(prediction, reference, matching) == (level >= first_mode_to_match), matching
        if matching != "lenient" or first_mode_to_match != LENIENT:
            assert is_match(reference, prediction, matching) == (level >= first_mode_to_match), matching


def test_extraction_does_not_apply_to_references():
    assert not is_match("larger", "The left lung is larger", "lenient")
    assert not is_match("no", "There is no fracture", "lenient")


@pytest.mark.parametrize("matching", sorted(NORMALIZERS))
def test_prediction_equal_to_reference_is_correct(matching):
    fragments = [
        *"aAB5-+<>=%$.,:?!*_()\n ", "the ", "is ", "There is no ", "no, ", "Answer: ", "B. ", "<think>", "</think>",
        "</s>", "<answer>", "USER: ", "ASSISTANT: ", "\\boxed{", "}", "1.50", "é", "’", "two", "lung",
    ]  # fmt: skip
    generator = random.Random(0)
    answers = ["".join(generator.choices(fragments, k=generator.randint(1, 8))) for _ in range(2_000)]
    for references in (answers, [[answer, "other"] for answer in answers], [[answer] * 10 for answer in answers]):
        assert zsvqa_hf.score(answers, references, ["type"] * len(answers), matching=matching)["accuracy"] == 100


@pytest.mark.parametrize(
    ("completion", "reference", "has_warning"),
    [
        ("The bars differ. The first is tallest.\n\nAnswer: A", "C", False),
        ("The bars differ. The first is tallest.", "C", True),
        ("The coat in this picture is blue.", "green", False),
        ("A man walks along the beach.", "green", True),
    ],
)
def test_lenient_sentence_warning_requires_failed_extraction(completion, reference, has_warning):
    warnings = zsvqa_hf.score([completion], [reference], ["type"], matching="lenient")["warnings"]
    assert [warning["code"] for warning in warnings] == (["verbose_predictions"] if has_warning else [])


def test_default_mode_keeps_answer_key_entries_distinct_and_formats_their_numbers():
    with get_shared_path("data/tdiuc/sample_answerkey.csv").open(newline="") as file:
        answers = [answer for answer, _ in csv.reader(file)]
    assert len(set(map(normalize_default, answers))) == len(answers) == 1484
    number_words = set(map(format_number_in_words, range(200_000)))
    assert [
        answer for answer in answers if ("hundred" in answer or "thousand" in answer) and answer not in number_words
    ] == []


@given(st.text(st.sampled_from("aA the.*'-,\n1?"), max_size=12), st.sampled_from(sorted(NORMALIZERS)))
def test_nonblank_answer_never_normalizes_to_blank(answer, matching):
    assert bool(NORMALIZERS[matching](answer).strip()) == bool(answer.strip())


@given(
    st.lists(st.sampled_from(["the", "is", "a", "no,", "2", "red", "there", "are", "answer:"]), min_size=1, max_size=5)
)
def test_lenient_mode_accepts_every_default_match(words):
    normalized, variant = " ".join(words).replace("2", "two"), f" {'  '.join(words).title()}."
    assert is_match(variant, normalized, "default")
    assert is_match(variant, normalized, "lenient")


def test_unknown_mode_is_rejected():
    with pytest.raises(zsvqa_hf.ZsvqaError, match="default, exact, lenient, vqa"):
        is_match("a", "a", "fuzzy")


def test_score_notes_count_completions_that_are_not_short_answers():
    completions = [
        "The coat is green.",
        "I cannot tell.",
        "green</s>",
        "<think>Well, it",
        "one hundred and five",
        "green",
    ]
    columns = completions, ["green"] * 6, ["color"] * 6
    result = zsvqa_hf.score(*columns)
    assert [note.partition(",")[0] for note in result["notes"][:3]] == [
        "2 of 6 predictions are sentences",
        "1 of 6 predictions have tags",
        "1 of 6 predictions were cut off while reasoning",
    ]
    assert 'With `matching="lenient"`, simple accuracy is 50.00' in result["notes"][3]
    notes = zsvqa_hf.score(*columns, matching="lenient")["notes"]
    assert [note.partition(",")[0] for note in notes] == [
        "1 of 6 predictions are sentences",
        "1 of 6 predictions were cut off while reasoning",
    ]
