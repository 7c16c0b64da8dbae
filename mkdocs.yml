site_name: jaxloss
strict: true
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Which loss do I need: index.md
  - Options: options.md
  - Last layers: linear-logits.md
  - Your trainer: your-trainer.md
  - Retrieval and ranking: retrieval.md
  - Recipes: recipes.md
  - Reference: reference.md
  - Coming from another library: migrating.md
  - Numbers and invalid input: numbers.md
  - Kernels: kernels.md
  - Sharding: sharding.md
  - Performance: performance.md
  - Architecture: architecture.md
exclude_docs: |
  results/*.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: docs
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
