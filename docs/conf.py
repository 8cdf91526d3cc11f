"""Sphinx's settings for `make docs`. The pages are plain Markdown, so that they read on a code host too."""

import sys
from pathlib import Path

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS / "_ext"), str(DOCS.parent / "src")]

from abreast.version import __version__ as release  # noqa: E402

project = "abreast"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "front_page", "source_pages", "docstrings"]

myst_heading_anchors = 6  # the same anchors as on a code host
smartquotes_action = "D"  # dashes only, since docstrings quote values such as "auto"

default_role = "literal"  # docstrings put code between single backticks, as Markdown does
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # many annotations name internal types
maximum_signature_line_length = 100
napoleon_use_ivar = True
napoleon_use_param = False  # keeps arguments that share a description on one line
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"abreast {release}"
html_static_path = ["_ext/site.css"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False
