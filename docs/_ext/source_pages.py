"""A link that leaves docs/, such as one to an example, leads to a page that shows that file or folder."""

from html import escape

from docutils import nodes
from sphinx import addnodes

LEXERS = {".py": "python", ".sh": "sh", ".sbatch": "sh", ".yaml": "yaml", ".toml": "toml", ".ipynb": "json"}


def page_of(app, path):
    return f"files/{path.relative_to(app.srcdir.parent).as_posix()}"


def redirect(app, doctree):
    """MyST makes a download of a link to a file, and a broken reference of one to a folder."""
    name = app.env.docname
    for link in list(
        doctree.findall(lambda node: isinstance(node, addnodes.download_reference | addnodes.pending_xref))
    ):
        path = (app.env.doc2path(name).parent / link["reftarget"]).resolve()
        outside = path.is_relative_to(app.srcdir.parent) and not path.is_relative_to(app.srcdir)
        if link.get("reftype") == "myst" and outside and path.exists():
            app.env.linked_files.add(path)
            address = app.builder.get_relative_uri(name, page_of(app, path))
            link.replace_self(nodes.reference("", "", *link.children, refuri=address, internal=True))


def pages(app):
    waiting, done = sorted(app.env.linked_files), set()
    while waiting:
        if (path := waiting.pop()) in done:
            continue
        done.add(path)
        page = page_of(app, path)
        if path.is_dir():
            inside = sorted(child for child in path.iterdir() if not child.name.startswith((".", "__")))
            waiting += inside
            links = ((app.builder.get_relative_uri(page, page_of(app, child)), child.name) for child in inside)
            body = "".join(f'<li><a href="{escape(address)}">{escape(name)}</a></li>' for address, name in links)
            body = f"<ul>{body}</ul>"
        else:
            text = path.read_text(encoding="utf-8")
            body = app.builder.highlighter.highlight_block(text, LEXERS.get(path.suffix, "text"))
        title = escape(page.removeprefix("files/"))
        yield page, {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def setup(app):
    app.connect("builder-inited", lambda app: vars(app.env).setdefault("linked_files", set()))
    app.connect("doctree-read", redirect, priority=100)  # before Sphinx collects the downloads
    app.connect("html-collect-pages", pages)
