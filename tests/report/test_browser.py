"""The page in a real browser."""

import csv
import shutil

import pytest

import zsvqa_hf
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.report import write_report
from zsvqa_hf.report.gallery import mark_words

SCRIPT = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"
MARKUP_TYPE = '</style><b id="odd">$\\frac{$ 猫'
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def load_report(browser, tmp_path):
    """Open a report, and assert that it makes no request and logs no error."""
    page, errors = browser.new_page(), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.url.endswith("page.html") or errors.append(request.url))

    def open_report(data, runs):
        write_report(Prepared.open(data), runs, tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_report
    page.close()
    assert errors == []


@pytest.mark.slow
def test_gallery_renders_and_filters_cards(load_report, prepared, bow_runs, write_predictions_file):
    oracle = write_predictions_file("oracle.json", prepared, "zero_shot", lambda row: row["answer"])
    page = load_report(prepared, [*bow_runs.values(), oracle])
    rows = {str(row["question_id"]): row for row in Prepared.open(prepared).read("zero_shot", "test").to_pylist()}
    cards = page.locator(".card:visible")
    page.get_by_role("group", name="Split").get_by_text("zero_shot test").click()
    assert cards.count() == 8
    page.get_by_text("show all questions").click()
    assert set(cards.locator(".type").all_inner_texts()) == {row["question_type"] for row in rows.values()}
    assert cards.locator("img").evaluate_all("all => all.filter(img => img.naturalWidth).length") == cards.count()

    total_count = cards.count()
    page.get_by_role("group", name="Type").get_by_text("color", exact=True).click()
    assert 0 < cards.count() < total_count
    for card in cards.all():
        row = rows[card.locator(".id").inner_text()]
        assert (row["question_type"], card.locator(".question").inner_text()) == ("color", row["question"])
        assert {word.lower() for word in card.locator("mark").all_inner_texts()} == set(row["held_out_words"])
        assert card.locator("dt").all_inner_texts() == ["reference", "bow", "oracle"]
        assert card.locator("dd.correct").last.inner_text() == row["answer"]

    page.get_by_role("group", name="Split").get_by_text("zero_shot_strict test").click()
    assert set(cards.locator("dt").all_inner_texts()) == {"reference", "bow"}


@pytest.mark.slow
def test_page_starts_with_cost_and_collapses_details(load_report, prepared, bow_runs):
    page = load_report(prepared, list(bow_runs.values()))
    chart, table = page.locator("figure").all()[:2]
    assert "bow" in chart.locator("svg:visible").text_content()
    assert table.locator("tbody th").all_inner_texts() == ["bow"] * 3

    by_type = page.locator("details", has_text="the paper’s Table 4")
    assert not by_type.locator("table").first.is_visible()
    by_type.locator("summary").click()
    with page.expect_download() as download:
        by_type.get_by_role("link", name="CSV").click()
    assert "zero_shot test bow" in download.value.path().read_text("utf-8")

    page.set_viewport_size({"width": 380, "height": 700})
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    assert chart.locator("svg:visible").bounding_box()["width"] < 380


@pytest.mark.slow
def test_page_escapes_user_text_and_needs_no_images(load_report, prepared, write_predictions_file, tmp_path):
    columns = ["question_id", "image_id", "question", "question_type", "answer"]
    with (tmp_path / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for split in ("train", "validation"):
            for row in Prepared.open(prepared).read("standard", split, columns).to_pylist():
                question_type = row["question_type"].replace("color", MARKUP_TYPE)
                writer.writerow({**row, "question": f"{SCRIPT} {row['question']}", "question_type": question_type})
    data = zsvqa_hf.prepare(tmp_path / "rows.csv", tmp_path / "data")
    page = load_report(data, [write_predictions_file("<i>model.json", data, "zero_shot", lambda row: SCRIPT)])

    assert page.title().startswith("Zero-shot VQA")
    assert page.locator("script, img, i, #odd").count() == 0
    assert page.locator(".question").first.inner_text().startswith(SCRIPT)
    assert page.locator("dd.wrong").first.inner_text() == SCRIPT
    assert page.locator("svg text", has_text=MARKUP_TYPE[:27]).count() >= 2
    page.get_by_role("group", name="Type").get_by_text(MARKUP_TYPE).click()
    assert set(page.locator(".card:visible .type").all_inner_texts()) == {MARKUP_TYPE}


@pytest.mark.slow
def test_missing_image_renders_placeholder(load_report, demo_source, write_predictions_file, tmp_path):
    data = zsvqa_hf.prepare(shutil.copytree(demo_source, tmp_path / "source"), tmp_path / "data")
    shutil.rmtree(tmp_path / "source" / "Images")
    page = load_report(data, [write_predictions_file("m.json", data, "standard", lambda row: "yes")])
    assert page.get_by_text("The image cannot be read.").count() == page.locator(".card").count() > 0


@pytest.mark.parametrize(
    ("text", "words", "marked", "expected"),
    [
        ("Is the Cat a bobcat?", "is the cat a bobcat", ["cat"], "Is the <mark>Cat</mark> a bobcat?"),
        ("The yak's <yak>", "the yak 's < yak >", ["yak"], "The <mark>yak</mark>&#39;s &lt;<mark>yak</mark>&gt;"),
        ("İzmir or Ankara", "i̇zmir or ankara", ["i̇zmir", "ankara"], "<mark>İzmir</mark> or <mark>Ankara</mark>"),
    ],
)
def test_mark_words_highlights_complete_tokens(text, words, marked, expected):
    assert mark_words(text, words.split(), marked) == expected
