site_name: camshaft
site_description: A PyTorch training engine in which every feature is a handler
site_dir: build/site
use_directory_urls: false # so that the built pages also open from a disk

theme:
  name: material
  font: false # the pages load nothing from other hosts
  features: [navigation.sections, content.code.copy, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_", "!^camshaft_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Tasks:
      - fine-tuning.md
      - predicting.md
      - several-losses.md
      - changing.md
      - batches.md
      - ranks.md
      - large-models.md
      - clusters.md
      - object-stores.md
      - ensembles.md
      - hangs.md
      - nans.md
      - checks.md
      - mlflow.md
      - notebooks.md
      - sweeps.md
      - ignite.md
      - extending.md
  - Concepts:
      - events.md
      - losses.md
      - checkpoints.md
      - data.md
      - metrics.md
      - sinks.md
  - Reference:
      - reference/engine.md
      - reference/handlers.md
      - reference/sinks.md
      - reference/ensemble.md
      - reference/checks.md
      - reference/kit.md
      - reference/command.md
      - reference/checkpoint-format.md
      - reference/spool-format.md
  - The project:
      - other-trainers.md
      - ecosystem.md
      - hardware.md
      - performance.md
      - architecture.md
