"""Prepares docstrings for the reference, and fails the build on one that is missing or describes a wrong argument."""

import inspect
import itertools
import re

from sphinx.util import logging

logger = logging.getLogger(__name__)


def described_arguments(lines):
    after = itertools.islice(itertools.dropwhile(lambda line: line != "Args:", lines), 1, None)
    for line in itertools.takewhile(lambda line: line.startswith(" "), after):
        if re.match(r" {4}\S", line):
            yield from (name.strip(" *") for name in line.partition(":")[0].split(","))


def prepare(app, kind, name, value, options, lines):
    if not any(lines):
        logger.warning("%s has no docstring", name)
    if described := set(described_arguments(lines)):
        parameters = inspect.signature(value).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if (unknown := described - set(parameters)) and not takes_any:
            logger.warning("%s describes arguments that it does not take: %s", name, ", ".join(sorted(unknown)))
    # napoleon would take what comes before a colon for a type.
    lines[:] = [":returns:" if line == "Returns:" else line for line in lines]
    if kind == "property":
        lines[:1] = [line.replace(":", r"\:") for line in lines[:1]]
    if "Example:" in lines:  # its lines are code, which napoleon would take for prose
        at = lines.index("Example:")
        lines[at : at + 1] = [".. rubric:: Example", "", ".. code-block:: python", ""]


def setup(app):
    app.connect("autodoc-process-docstring", prepare, priority=100)  # before napoleon
