site_name: keras-rwnn
site_description: Train, combine and ship neural networks made from graphs, on Keras
docs_dir: build/docs  # Written by scripts/stage_docs.py.
use_directory_urls: false  # The site then works from a directory, without a server.

theme:
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Home: index.md
  - install.md
  - Guides:
      - commands.md
      - photos.md
      - data.md
      - chains.md
      - methods.md
      - segmentation.md
      - merging.md
      - export.md
  - papers.md
  - results.md
  - Reference:
      - reference.md
      - architecture.md
      - CHANGELOG.md

markdown_extensions: [admonition, pymdownx.highlight, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "!^on_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  invalid_links: true
  invalid_link_anchors: true
