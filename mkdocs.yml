site_name: zsvqa-hf
site_description: Measure how VQA models perform on words that are unseen in training
site_dir: site
use_directory_urls: false  # so that the built pages open from the file system

hooks: [docs/generate_reference.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: mkdocs
  highlightjs: false  # it would be loaded from a CDN

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            extensions: [docs/generate_reference.py:SpecSignatures]
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true

nav:
  - Home: index.md
  - Getting started: getting-started.md
  - Concepts:
      - concepts/splits.md
      - concepts/cost.md
      - concepts/metrics.md
      - concepts/glossary.md
  - How-to guides:
      - how-to/run-experiment.md
      - how-to/prepare-data.md
      - how-to/share-split.md
      - how-to/train.md
      - how-to/own-model.md
      - how-to/ablation.md
      - how-to/cluster.md
      - how-to/trainer.md
      - how-to/vlm.md
      - how-to/predict.md
      - how-to/score.md
      - how-to/measure-cost.md
      - how-to/lmms-eval.md
      - how-to/report.md
      - how-to/profile.md
  - Reference:
      - reference/cli.md
      - reference/api.md
      - reference/experiment-file.md
      - reference/input-formats.md
      - reference/directory-formats.md
      - reference/matching.md
      - reference/models.md
      - reference/vlm.md
      - reference/profile-measures.md
      - reference/architecture.md
  - Results:
      - results/accuracy.md
      - results/profiles.md
      - results/speed.md
  - Limitations: limitations.md
