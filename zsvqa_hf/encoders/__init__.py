"""Frozen pretrained encoders. Each distinct image or text is encoded once per encoder, and then cached."""
