"""The README is the site's front page, and the tables under its "Manual" heading are the navigation.

So there is one list of pages, and Sphinx fails on a page that is missing from it.
"""

import re


def navigation(readme):
    """A toctree for each subsection of "Manual", with the pages that its table links to."""
    manual = readme.partition("\n## Manual\n")[2].partition("\n## ")[0]
    for section in manual.split("\n### ")[1:]:
        caption, _, table = section.partition("\n")
        cells = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)
        links = re.findall(r"\[([^]]+)\]\(docs/([^)#]+)\.md\)", " ".join(cells))
        entries = "".join(f"{title.replace('`', '')} <{page}>\n" for title, page in links)
        yield f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def read(app, name, source):
    if name == app.config.root_doc:
        readme = (app.srcdir.parent / "README.md").read_text(encoding="utf-8")
        seen_from_docs = re.sub(r"\]\((?!https?:|#)", "](../", readme).replace("](../docs/", "](")
        source[0] = seen_from_docs + "".join(navigation(readme))
    source[0] = re.sub(r"\]\((\.\./)+README\.md", f"](/{app.config.root_doc}.md", source[0])


def setup(app):
    app.connect("source-read", read)
