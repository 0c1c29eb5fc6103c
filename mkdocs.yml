site_name: FL-OA
site_description: Federated learning on Flower that keeps working when devices lie or fail
strict: true
use_directory_urls: false
exclude_docs: |
  mkdocs/*.py
  __pycache__/
hooks: [docs/mkdocs/commands.py, docs/mkdocs/repository.py]
watch: [README.md, CONTRIBUTING.md]
extra_css: [mkdocs/manual.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # a web font would need the network
  features: [navigation.sections, navigation.footer, content.code.copy, toc.integrate]
  palette: {primary: blue grey, accent: blue}

markdown_extensions:
  - toc: {permalink: true, toc_depth: 2}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
            docstring_options: {warnings: false}

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Tutorial for a consortium: consortium.md
  - Choose a strategy: choosing.md
  - Guides:
      - Work from Python: python.md
      - Compare defences: sweeps.md
      - Train on sites' data: sites.md
      - What is chosen for you: recipe.md
      - Use the model: predicting.md
      - Survey the sites: survey.md
      - Models at the sites: models.md
      - Read and track a run: reports.md
      - Fine-tune a pretrained model: pretrained.md
      - Find and remove backdoors: backdoors.md
      - Keep updates private: privacy.md
      - Add differential privacy: differential-privacy.md
      - Handle unreliable devices: unreliable.md
      - Add your own code: extending.md
      - Protect your Flower app: own-app.md
      - Deploy: deployment.md
      - Operate: operating.md
      - Examples: examples.md
      - Contribute: CONTRIBUTING.md
  - Explanations:
      - Architecture: architecture.md
      - The cone audit: cone.md
      - The papers in the code: papers.md
      - Threat model: threat-model.md
      - Results: results.md
      - Results in full: tables.md
      - Performance: performance.md
  - Reference:
      - Glossary: glossary.md
      - Commands: commands.md
      - Settings: settings.md
      - Classes and functions: reference.md
      - Rules: rules.md
      - Attacks: attacks.md
      - Data: data.md
      - The run folder: run-folder.md
      - Changelog: CHANGELOG.md
