"""Sphinx's settings for `make docs`.

The site's source is the whole repository, with the README as its home page. So a relative link works both
here and on a code host: a Markdown file becomes a page, and any other file a download.
"""

import re
from typing import Any

project = "dpr-kernels"
copyright = "The dpr-kernels authors"
extensions = ["myst_parser"]
html_theme = "furo"
html_title = project
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "benchmarks/**.md"]
exclude_patterns = [".*", "build", "dist", "runs"]
myst_heading_anchors = 4
nitpicky = True
smartquotes = False  # it would turn --option into a dash


def _add_navigation(app: Any, name: str, source: list[str]) -> None:
    """The sidebar lists the pages in the order of the README's last section, and then any others."""
    if name == root_doc:
        listed = re.findall(r"\]\(([\w/]+)\.md\)", source[0].rpartition("\n## ")[2])
        pages = dict.fromkeys([*listed, *sorted(app.env.found_docs - {root_doc})])
        source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"


def setup(app: Any) -> None:
    app.connect("source-read", _add_navigation)
