site_name: torch_npu
site_description: An npu device and an hccl backend for PyTorch, with a watchdog that names the rank at fault.
site_dir: build/site
use_directory_urls: false # So that the pages also open from a folder.
strict: true

theme:
  name: material
  font: false # The fonts would be fetched from Google.
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

hooks: [tools/site_hooks.py]
watch: [CHANGELOG.md, CONTRIBUTING.md]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., launcher, watchdog]
          options:
            allow_inspection: false # From the sources alone, so that the site needs no build.
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            line_length: 76
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# A page that is not listed here comes last in the section of its folder.
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/train.md
      - tutorials/monitor.md
      - tutorials/recover.md
  - How-to guides:
      - guides/install.md
      - Failures:
          - guides/troubleshooting.md
          - guides/watchdog.md
          - guides/watchdog-backends.md
          - guides/explain.md
          - guides/metrics.md
      - Long runs:
          - guides/cluster.md
          - guides/etcd.md
          - guides/checkpoints.md
          - guides/recovery.md
          - guides/torchft.md
          - guides/health.md
          - guides/silent-corruption.md
      - Training:
          - guides/parallelism.md
          - guides/frameworks.md
          - guides/attention.md
          - guides/compile.md
          - guides/graphs.md
          - guides/profiler.md
          - guides/cpp.md
      - With and without a card:
          - guides/check.md
          - guides/testing.md
          - guides/cann.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - Python API:
          - reference/api.md
          - reference/api-device.md
          - reference/api-distributed.md
          - reference/api-operators.md
          - reference/api-tools.md
      - Device:
          - reference/device.md
          - reference/memory.md
          - reference/graphs.md
          - reference/compile.md
          - reference/operators.md
          - reference/upstream.md
      - Jobs:
          - reference/hccl.md
          - reference/parallelism.md
          - reference/launcher.md
          - reference/checkpoints.md
          - reference/recovery.md
          - reference/security.md
      - Diagnosis:
          - reference/verdicts.md
          - reference/incident-files.md
          - reference/metrics.md
          - reference/preflight.md
          - reference/profiler.md
          - reference/check.md
          - reference/testing.md
      - Cards:
          - reference/cann.md
          - reference/cann-operators.md
          - reference/cann-operator-list.md
      - Evidence:
          - reference/benchmarks.md
          - reference/frameworks.md
          - reference/torch-suite.md
      - reference/glossary.md
      - repository/CHANGELOG.md
  - Design:
      - design/architecture.md
      - design/watchdog.md
      - design/threads.md
      - design/cann-witness.md
      - repository/CONTRIBUTING.md
