"""A fixture that compiles LaTeX."""

import shutil
import subprocess

import pytest


@pytest.fixture
def pdflatex(tmp_path):
    """Compile the body of a two-column document, and return the log."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex, with booktabs and graphicx")

    def compile_body(body):
        start = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
        (tmp_path / "t.tex").write_text(f"{start}\n{body}\\end{{document}}", "utf-8")
        process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "t.tex"], cwd=tmp_path, capture_output=True)
        log = process.stdout.decode(errors="replace")
        assert process.returncode == 0, log
        return log

    return compile_body
