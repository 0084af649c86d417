title: Why More GPUs Stop Helping
author: The coursekit authors
copyright: ""

# Sources and solutions must never be built: the site publishes each page's file whole, under _sources/.
only_build_toc_files: true
exclude_patterns:
  - ".*"
  - ".*/**"
  - "**/.ipynb_checkpoints"
  - _build
  - my-course
  - book/source
  - labs/source
  - labs/solutions
  - coursekit
  - tests
  - README.md

repository:
  # The course's address on GitHub, which gives each lab a Colab button. The Pages workflow supplies its own.
  url: ""

execute:
  # The notebooks are committed with their outputs, and nbval runs them.
  execute_notebooks: "off"

parse:
  # Only what JupyterLab and Colab also show.
  myst_enable_extensions: [dollarmath, linkify]

html:
  extra_footer: Text under CC BY 4.0, code under the MIT licence.

latex:
  use_jupyterbook_latex: false

sphinx:
  extra_extensions:
    - coursekit.publishing.sphinx_extension
    - coursekit.publishing.glossary
  recursive_update: true
  config:
    language: en_GB
    html_show_copyright: false
    html_context:
      default_mode: auto
    html_theme_options:
      # The side bar has a search box already.
      navbar_persistent: []
    myst_heading_anchors: 3
    # Or a file name such as setup.py becomes a link to a web site.
    myst_linkify_fuzzy_links: false
