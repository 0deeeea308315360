"""Sphinx's settings. `make docs` builds the site, whose reference comes from the docstrings."""

import torch
from sphinx.application import Sphinx

import torchrand

project, release = "torchrand", torchrand.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", f"torchrand {release}", False
default_role = "code"
autodoc_typehints, autodoc_member_order = "none", "bysource"
napoleon_use_ivar, toc_object_entries_show_parents = True, "hide"


def _schemas() -> str:
    names = sorted(name for name in torch.ops.torchrand if not name.startswith("_"))
    packets = [getattr(torch.ops.torchrand, name) for name in names]
    schemas = [getattr(packet, each)._schema for packet in packets for each in packet.overloads()]
    return "\n".join(str(schema).removeprefix("torchrand::") for schema in schemas)


myst_heading_anchors = 3
myst_enable_extensions = ["substitution"]
myst_substitutions = {"schemas": f"```text\n{_schemas()}\n```"}

# The sidebar. It is added here, so that the pages read as plain Markdown too.
_CONTENTS = {
    "index": {
        "Start": "install tutorial",
        "Guides": "guides/converting guides/runs guides/data guides/diffusion guides/tokens "
        "guides/weights guides/debugging guides/pytorch guides/gpu",
        "Background": "comparison performance accuracy stability changelog",
        "Reference": "reference/index stream",
        "Contributors": "development/*",
    },
    "reference/index": {
        "Reference": "keys distributions dropout choosing converting training operators"
    },
}


def _add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    for caption, pages in _CONTENTS.get(page, {}).items():
        lines = "```{toctree}", ":hidden:", ":glob:", f":caption: {caption}", *pages.split(), "```"
        source[0] += "\n" + "\n".join(lines) + "\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", _add_contents)
