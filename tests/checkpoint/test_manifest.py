import json

import pytest

from abreast.checkpoint.manifest import VERSION
from abreast.checkpoint.reading import read
from abreast.errors import CheckpointError
from tests.checkpoint.helpers import listing, newest, save, snapshot


def edit_manifest(path, **changes):
    (path / "manifest.json").write_text(json.dumps(json.loads((path / "manifest.json").read_text()) | changes))


def test_a_newer_format_is_an_error_and_is_not_taken_for_damage(tmp_path):
    save(tmp_path, snapshot(1))
    edit_manifest(save(tmp_path, snapshot(2)), version=VERSION + 1)
    with pytest.raises(
        CheckpointError, match=rf"version {VERSION + 1}, which is newer than version {VERSION}.*Upgrade"
    ):
        newest(tmp_path)
    assert listing(tmp_path) == ["step-00000001", "step-00000002"]


def test_the_manifest_has_a_checksum_of_its_own_that_ignores_layout(tmp_path):
    path = save(tmp_path, snapshot(1))
    text = (path / "manifest.json").read_text()
    (path / "manifest.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(path)["step"] == 1
    (path / "manifest.json").write_text(text)
    edit_manifest(path, step=3)
    with pytest.raises(CheckpointError, match=r"manifest\.json does not match"):
        read(path)


@pytest.mark.parametrize("text", ["", "[]", "null", '{"format": "other"}', "[" * 100_000])
def test_a_manifest_that_is_none_is_damage(tmp_path, text):
    path = save(tmp_path, snapshot(1))
    (path / "manifest.json").write_text(text)
    with pytest.raises(CheckpointError, match="is damaged"):
        read(path)
