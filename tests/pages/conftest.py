from support.latex import pdflatex  # noqa: F401
