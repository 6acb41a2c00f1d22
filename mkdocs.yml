# The manual. CONTRIBUTING.md says how to build it.
site_name: encoding-ops
site_description: Fast TorchScript custom operators for computer vision, for Python and C++
site_dir: build/site
strict: true
use_directory_urls: false # so that the site also opens from a folder

nav:
  - Home: index.md
  - Installing: install.md
  - Tutorials:
      - Speed up a model: tutorials/speed-up-a-model.md
      - Run an old repository: tutorials/old-repository.md
      - Deploy to C++: tutorials/deploy-to-cpp.md
  - Optimizing a model: optimize.md
  - Operators:
      - Overview: operators.md
      - Batch normalization: syncbn.md
      - Encoding: encoding.md
      - Correlation and warping: correlation.md
      - Detection: detection.md
      - Frame interpolation: interpolation.md
      - Deformable attention and convolution: deformable.md
      - Derivatives: derivatives.md
  - Old projects:
      - migration.md
      - old-names.md
  - Serving: serving.md
  - Exporting to ONNX: onnx.md
  - API reference:
      - encoding_ops: reference/package.md
      - encoding_ops.nn: reference/nn.md
      - encoding_ops.functional: reference/functional.md
  - Benchmarks:
      - Summary and method: benchmarks.md
      - Whole models: benchmarks/models.md
      - Batch normalization: benchmarks/syncbn.md
      - Encoding: benchmarks/encoding.md
      - Correlation and warping: benchmarks/correlation.md
      - Detection: benchmarks/detection.md
      - Frame interpolation: benchmarks/interpolation.md
      - Deformable attention and convolution: benchmarks/deformable.md
      - Random shapes: benchmarks/shapes.md
  - Development:
      - Contributing: contributing.md
      - Architecture: architecture.md
      - Kernels:
          - The shared core: kernels/index.md
          - Batch normalization: kernels/syncbn.md
          - Encoding: kernels/encoding.md
          - Correlation and warping: kernels/correlation.md
          - Detection: kernels/detection.md
          - Frame interpolation: kernels/interpolation.md
          - Deformable attention and convolution: kernels/deformable.md
  - Changelog: changelog.md

exclude_docs: /hooks/
not_in_nav: /source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks/repository_links.py]
watch: [CHANGELOG.md, CONTRIBUTING.md, README.md, python/encoding_ops]

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # reads the sources, so it needs neither torch nor a build
            docstring_options: { returns_multiple_items: false }
            docstring_section_style: list
            extensions: [docs/hooks/docstring_links.py]
            filters: ["!^_"]
            inherited_members: [forward, reset_parameters, reset_params]
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
