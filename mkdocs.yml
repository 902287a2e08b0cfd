site_name: jaxbf16
site_description: Blockwise FP8 training and inference for JAX on NVIDIA Hopper

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# The pages are also read in the repository, so they use nothing that GitHub's Markdown lacks.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

watch: [jaxbf16]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_style: google
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Manual:
      - Home: index.md
      - Installing: install.md
      - Tutorial: tutorial.md
      - Frameworks:
          - Flax: guides/flax.md
          - Equinox: guides/equinox.md
          - MaxText: guides/maxtext.md
          - Levanter: guides/levanter.md
          - Keras: guides/keras.md
      - Guides:
          - guides/autocast.md
          - guides/bf16.md
          - guides/sharding.md
          - guides/experts.md
          - guides/lora.md
          - guides/large-models.md
          - guides/divergence.md
          - guides/checkpoints.md
          - guides/serving.md
      - What to expect:
          - performance.md
          - numerics.md
  - Reference:
      - reference/layers.md
      - reference/autocast.md
      - reference/training.md
      - reference/quantization.md
      - reference/collectives.md
      - reference/checkpoints.md
      - reference/runtime.md
  - Internals:
      - internals/architecture.md
      - internals/autocast.md
      - internals/sharding.md
      - internals/checkpoints.md
      - internals/gemm.md
      - internals/benchmarks.md
      - internals/building.md
