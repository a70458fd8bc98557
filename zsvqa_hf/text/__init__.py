"""Tokenization, word families and answer normalization."""
