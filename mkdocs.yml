site_name: keras-replicate
strict: true
use_directory_urls: false  # The site then also opens straight from the folder.
hooks:
  - docs/hooks.py
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: source/
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [wide.css]
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_options:
              warn_missing_types: false
nav:
  - Overview: index.md
  - getting_started.md
  - options.md
  - slow_steps.md
  - memory.md
  - troubleshooting.md
  - Guides:
      - training.md
      - models.md
      - weights.md
      - stages.md
      - own_code.md
      - keras_hub.md
      - checkpoints.md
      - resuming.md
      - cluster.md
      - dask.md
      - migrating.md
  - Reference:
      - api.md
      - performance.md
      - security.md
      - changelog.md
  - For contributors:
      - design.md
      - testing.md
      - contributing.md
