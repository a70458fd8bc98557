"""A report's `tables` directory, which may contain the user's own and edited files."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("has_digests", [True, False], ids=["current", "release 0.2"])
def test_new_report_touches_only_its_unchanged_files(
    run_report, prepared, write_predictions_file, tmp_path, has_digests
):
    files = [
        write_predictions_file(f"m_{name}.json", prepared, name, lambda row: "yes")
        for name in ("standard", "zero_shot")
    ]
    tables = tmp_path / "tables"
    assert run_report(*files).code == 0
    if not has_digests:
        (tables / ".digests.json").unlink()
    user_files = [tables / name for name in ("accuracy.tex", "gap.tex", "cost.tex")]  # rewritten, stale and unknown
    for path in user_files:
        path.write_text("edited")

    result = run_report(files[0])
    assert [path.read_text() for path in user_files] == ["edited"] * 3
    assert "accuracy.new.tex" in result.err and "zero-shot" not in (tables / "accuracy.md").read_text("utf-8")
    assert sorted(path.name for path in tables.glob("*.new.*")) == ["accuracy.new.tex"]
    assert not (tables / "gap.md").exists()
