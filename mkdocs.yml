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
  - Tutorials:
      - tutorials/moving.md
      - tutorials/own-data.md
      - tutorials/fine-tuning.md
      - tutorials/detection.md
      - tutorials/segmentation.md
      - tutorials/volumes.md
      - tutorials/cloud.md
      - tutorials/waiting.md
      - tutorials/extending.md
  - Guides:
      - sources.md
      - formats.md
      - label-maps.md
      - storage.md
      - packs.md
      - recipes.md
      - transforms.md
      - distributed.md
      - tensorflow.md
      - clusters.md
      - gpu.md
      - inspecting.md
      - features.md
  - Reference:
      - commands.md
      - limits.md
      - reference/data.md
      - reference/loader.md
      - reference/recipes.md
      - reference/transforms.md
      - reference/errors.md
      - reference/extend.md
      - reference/tools.md
  - The project:
      - performance.md
      - architecture.md
      - core.md
      - development.md
      - changelog.md
