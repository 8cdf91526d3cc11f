"""The likely cause of a difference, from where two runs diverged and what the probes found."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from abreast.verify.probes import Findings
from abreast.verify.traces import BATCH, LOSS, Site, Trace, differs, first_difference
from abreast.verify.verdict import CAUSES


class Cause(NamedTuple):
    name: str
    site: Site = LOSS
    detail: str = ""

    def explained(self) -> str:
        place = place_of(self.site)
        return CAUSES[self.name].format(Place=place[0].upper() + place[1:], detail=self.detail)


def place_of(site: Site) -> str:
    layer = f"layer {site.layer!r}" if site.layer else "the model"
    places = {"batch": "the dataset or collate function", "input": f"the code before {layer}", "loss": "the loss"}
    return places.get(site.side, layer)


def causes(one: Sequence[Trace], several: Sequence[Trace], found: Findings, tolerance: float) -> list[Cause]:
    """The first is what acts earliest in the step."""
    if found.loading:
        return [Cause(found.loading, BATCH)]
    order = {site: k for k, site in enumerate([*one[0], LOSS])}
    same_pieces = len(one) == len(several)
    suspects = [Cause("private generator", found.unrepeatable)] if found.unrepeatable else []
    if not same_pieces:
        batchnorms = (site for site in order if site.side == "output" and site.layer in found.batchnorms)
        if site := next(batchnorms, None):
            suspects.append(Cause("batchnorm", site))
        if found.random and found.random != found.unrepeatable:
            suspects.append(Cause("dropout", found.random))
    suspects.sort(key=lambda cause: order.get(cause.site, 0))
    site = first_difference(one, several, tolerance)
    if site and (not suspects or order[site] < order.get(suspects[0].site, 0)):
        suspects.insert(0, Cause("process" if same_pieces else "layer", site))
    if suspects or same_pieces or found.mixture is None:
        return suspects or [Cause("process")]

    needed, given, misfit = found.mixture
    slack = 100 * tolerance
    if misfit < slack and abs(needed.sum() - 1) < slack:
        if np.allclose(needed, given, rtol=0, atol=tolerance):
            return [Cause("process")]
        return [Cause("weight", detail=f"they get the shares {_shares(given)} and need {_shares(needed)}")]
    if misfit < slack and np.allclose(needed, 1, rtol=0, atol=slack):
        return [Cause("sum")]
    return [Cause("padding" if differs(one, several, BATCH, tolerance) is None else "loss")]


def _shares(values: np.ndarray) -> str:
    return " : ".join(f"{abs(value):.3f}" for value in values[:8]) + " : ..." * (len(values) > 8)
