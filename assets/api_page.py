"""A MkDocs hook. It adds the docstrings to the API page, whose source stays readable on GitHub."""

from typing import Any

import kappa_lens


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "api.md":
        return markdown
    entries = (f"::: kappa_lens.{name}" for name in sorted(kappa_lens.__all__, key=str.lower))
    return "\n\n".join([markdown, "## Signatures", *entries])
