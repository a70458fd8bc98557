"""Language profiles of question and caption corpora, after Yu and Sun, "Dataset vs Reality" (arXiv 2212.02726)."""
