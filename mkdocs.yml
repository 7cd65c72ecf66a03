site_name: bkm_jax
site_dir: output/site
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Using it:
      - bags.md
      - choosing.md
      - tables.md
      - classes-and-numbers.md
      - clinical.md
      - instances.md
      - supervision.md
      - search.md
      - diagnostics.md
      - slides.md
      - images.md
      - localization.md
      - command-line.md
      - file-formats.md
      - scaling.md
  - Evidence:
      - results.md
      - paper.md
      - data.md
  - Reference:
      - pooled.md
      - model.md
      - api.md
      - storage.md
      - architecture.md
