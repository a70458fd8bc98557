"""Prediction with a trained run, a vision-language model or a server. Only a backend that needs torch imports it."""
