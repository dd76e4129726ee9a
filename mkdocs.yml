site_name: ingest
site_description: A fast, exact input pipeline for distributed vision training
site_dir: build/site
use_directory_urls: false  # so that the pages open from disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /repository/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            extensions: [docs/site_hooks.py:FenceExamples]
            filters: ["!^_", "!^(bind|bound|configure|draw|on_batch|catalog|stepper)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - Load data:
      - loader.md
      - tutorials/moving.md
      - tensorflow.md
      - sources.md
      - formats.md
      - tutorials/own-data.md
      - storage.md
      - transforms.md
      - recipes.md
  - Train a model:
      - tutorials/fine-tuning.md
      - tutorials/segmentation.md
      - tutorials/detection.md
      - tutorials/volumes.md
      - tutorials/video.md
      - tutorials/text-to-image.md
      - commands.md
  - Scale up:
      - tutorials/waiting.md
      - clusters.md
      - gpu.md
      - performance.md
      - limits.md
  - Reference:
      - reference/data.md
      - reference/loader.md
      - reference/recipes.md
      - reference/transforms.md
      - reference/errors.md
      - reference/extend.md
      - reference/tools.md
  - Change ingest:
      - tutorials/extending.md
      - architecture.md
      - development.md
      - changelog.md
