# Zensical builds the site from this file: `make docs`. The build needs no network and does not import torch.
site_name: torchswarm
site_dir: site
use_directory_urls: false # the pages then open from the file system
exclude_docs: |
  *.py
  __pycache__/

theme:
  font: false # the default fonts are loaded from the network
  features: [navigation.sections, content.code.copy]

nav:
  - index.md
  - Manual:
      - getting-started.md
      - problems.md
      - objectives.md
      - multi-objective.md
      - fitting.md
      - policies.md
      - experiments.md
      - extending.md
  - Reference:
      - reference/api.md
      - reference/configuration.md
      - reference/reports.md
  - Benchmarks:
      - benchmarks/league.md
      - benchmarks/speed.md
      - benchmarks/fits.md
      - benchmarks/controller.md
      - benchmarks/problems.md
      - benchmarks/fronts.md
      - benchmarks/policies.md
      - benchmarks/papers.md
  - Internals:
      - internals/architecture.md
      - internals/compiler.md
      - internals/cuda.md
      - internals/formats.md

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/griffe_extension.py]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
