"""`open_vocab`: a model that scores an answer by its embeddings, so the answer need never have been a label."""
