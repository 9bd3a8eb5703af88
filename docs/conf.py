"""Sphinx's settings. `build.py` lays out the pages and runs it."""

import re

project, html_title, html_theme = "regrew", "regrew", "furo"
html_show_copyright = False
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
exclude_patterns = ["docs/index.md"]  # the site's first page includes it
myst_heading_anchors, nb_execution_mode = 3, "off"
default_role, add_module_names, napoleon_use_ivar, napoleon_use_rtype = "code", False, True, False
autodoc_member_order, autodoc_default_options = "bysource", {"members": True}
maximum_signature_line_length = 100


def _escape_bars(app, what, name, value, options, lines):
    """In a docstring |x| is an absolute value, which Sphinx would read as a substitution."""
    in_example = False
    for index, line in enumerate(lines):
        in_example = line.lstrip().startswith(">>>") or (in_example and bool(line))
        if not in_example:
            lines[index] = re.sub(r"(`[^`]*`)|\|", lambda match: match[1] or r"\|", line)


def _skip_fields(app, what, name, value, skip, options):
    """A class's docstring describes its fields, and what other packages add to it is in their manuals."""
    function = value.fget if isinstance(value, property) else value
    return skip or not (callable(function) and getattr(function, "__module__", "").startswith("regrew"))


def setup(app):
    app.connect("autodoc-process-docstring", _escape_bars)
    app.connect("autodoc-skip-member", _skip_fields)
