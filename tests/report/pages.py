"""Writing a log, and reading the page that is made of it."""

from html.parser import HTMLParser

from abreast.cli import main
from tests.callbacks.records import play


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.words = [], []
        self.source = source
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)

    def all(self, tag, attribute):
        return [found.get(attribute) for name, found in self.tags if name == tag]


def write(folder, records):
    play([{**one, "run_dir": str(folder)} if one["kind"] == "start" else one for one in records], run_dir=folder)
    return folder


def report(folder):
    assert main(["report", str(folder)]) == 0
    return Page((folder / "report.html").read_text("utf-8"))
