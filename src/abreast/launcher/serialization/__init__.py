"""Sending objects between the caller and its worker processes."""

from abreast.launcher.serialization.carrier import with_carrier
from abreast.launcher.serialization.payload import Manifest, Payload, deserialize, serialize

__all__ = ["Manifest", "Payload", "deserialize", "serialize", "with_carrier"]
