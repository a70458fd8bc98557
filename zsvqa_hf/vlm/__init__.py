"""Vision-language models: loading, prompts, generation and likelihoods."""
