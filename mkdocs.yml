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
  - Guide:
      - bags.md
      - instances.md
      - outcomes.md
      - evaluation.md
      - slides.md
      - images.md
      - command-line.md
      - file-formats.md
      - chains.md
  - models.md
  - api.md
  - benchmarks.md
  - paper.md
  - data.md
  - design.md
