"""The user's own `torch.nn.Module` as a model. docs/how-to/own-model.md says what it may define."""
