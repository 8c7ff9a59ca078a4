"""Sphinx's settings. build.py writes the sources that they apply to."""

import milr_stats

project = "milr_stats"
release = milr_stats.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False

# Headings get the anchors that they have when the Markdown is read in the repository.
myst_heading_anchors = 4
smartquotes_action = "D"  # dashes only: a docstring's "choices" are Python

# In a docstring, `name` is a link if there is such an object, and code otherwise.
default_role = "py:obj"
add_module_names = False
autodoc_typehints = "none"  # the docstrings give the types, in a user's words
autosummary_generate = False
napoleon_google_docstring = False
# These keep "params, bse : Series" as one entry, and its words from being taken for links.
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False
napoleon_use_rtype = False


def keep_colons(app, what, name, obj, options, lines):
    """Napoleon reads a property's first line as "type: text", so give it an empty comment."""
    if what in ("attribute", "property") and lines:
        lines[:0] = ["..", ""]


def setup(app):
    app.connect("autodoc-process-docstring", keep_colons, priority=400)  # Napoleon's is 500
