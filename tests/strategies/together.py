"""Tests whose bodies run on every rank of one launch, since starting processes costs more than they do."""

import functools
import traceback

import abreast


class Together:
    """`@together` turns a function of (folder) into a test. The first such test to run launches them all."""

    def __init__(self, devices=3):
        self.devices, self.bodies, self.outcomes = devices, {}, None

    def __call__(self, body):
        self.bodies[body.__name__] = body

        def test(tmp_path_factory):
            self.check(body.__name__, tmp_path_factory)

        return test

    def add(self, name, body, *args):
        self.bodies[name] = functools.partial(_without_folder, body, args)
        return name

    def check(self, name, tmp_path_factory):
        if self.outcomes is None:
            folder = tmp_path_factory.mktemp("together")
            self.outcomes = [dict.fromkeys(self.bodies, "the launch failed; see the first test")]
            self.outcomes = abreast.launch(_run, self.bodies, folder, devices=self.devices, timeout=100)
        for rank, failures in enumerate(self.outcomes):
            assert name not in failures, f"rank {rank}: {failures[name]}"


def _without_folder(body, args, folder):
    body(*args)


def _run(bodies, folder):
    failures = {}
    for name, body in bodies.items():
        try:
            body(folder / name)
        except BaseException:  # pytest's own failures are not Exceptions
            failures[name] = traceback.format_exc()
    return failures
