"""The site: the manual and the reference. Build it with `sphinx-build -W -c docs . build/site`.

Its root is the repository's, so that a link means the same in both.
"""

import re
import shutil

import tapelib

project, release = "tapelib", tapelib.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
html_theme = "furo"
html_title = f"tapelib {release}"
html_show_copyright = False
myst_heading_anchors = 4

default_role = "code"
add_module_names = False
autodoc_default_options = {"members": True}
autodoc_preserve_defaults = True
# Nests and arrays are typed Any, and the docstrings say more than that would.
autodoc_typehints = "none"


def add_navigation(app, page, source):
    """The pages in the order in which the README first links to them, and then any others."""
    if page == root_doc:
        linked = re.findall(r"\]\((docs/\w+)\.md", source[0])
        pages = dict.fromkeys([*linked, *sorted(app.env.found_docs - {root_doc})])
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *pages, "```"])


def hide_internal_constructors(app, kind, name, value, options, signature, returns):
    return ("", None) if name.rpartition(".")[2] in ("Graph", "Operation", "Program") else None


def skip_fields(app, kind, name, value, skip, options):
    """A class's own docstring describes these."""
    return (value.__doc__ or "").startswith("Alias for field") or None


def add_front_page(app, error):
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-signature", hide_internal_constructors)
    app.connect("autodoc-skip-member", skip_fields)
    app.connect("build-finished", add_front_page)
