site_name: kappa_lens
site_description: Measure and close the gap between what a language model knows and what it answers.
strict: true
use_directory_urls: false  # so that the built pages also work from disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Walk-throughs: [explorer.md, figures.md, hooks.md]
  - Guide: [questions.md, models.md, report.md, portable.md, python.md, compare.md, causes.md]
  - Research: [method.md, experiments.md, extensions.md]
  - Measurements: [results.md, reproduction.md, speed.md]
  - Reference: [hook-rules.md, files.md, api.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [assets/api_page.py]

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
            show_bases: false
            separate_signature: true
            members_order: source
            merge_init_into_class: false
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
