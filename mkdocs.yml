site_name: fusekit
theme:
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - index.md
  - Sorting documents:
      - tutorial.md
      - review.md
      - sorting.md
      - splitting.md
      - distilling.md
  - Experiments:
      - composing.md
      - tasks.md
      - ablations.md
      - reports.md
      - vectors.md
      - paper.md
  - Extending:
      - plugins.md
      - architecture.md
  - Deploying:
      - runtime.md
      - deployment.md
      - scaling.md
  - Reference:
      - data.md
      - documents.md
      - training.md
      - predicting.md
      - runs.md
      - benchmarks.md
      - reference/cli.md
      - reference/config.md
      - reference/components.md
      - reference/api.md
plugins:
  - search
  - macros: { module_name: tools/docs_macros, on_error_fail: true, on_undefined: strict }
  - mkdocstrings:
      handlers:
        python:
          options: { show_root_heading: true, show_source: false, show_bases: false, heading_level: 2, members_order: source }
markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }
  - toc: { permalink: true }
validation:
  anchors: warn
  omitted_files: warn
