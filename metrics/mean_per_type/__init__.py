"""The `evaluate` module, and the modules of zsvqa-hf that it imports."""
