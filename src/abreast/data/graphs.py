"""torch-geometric's loaders. They are told by their classes' modules, so that the library is never imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

FINISHING = tuple(f"torch_geometric.loader.{name}_loader" for name in ("node", "link", "zip"))
"""Their iterator only passes each collated batch through the loader's `filter_fn`, unless `filter_per_worker`."""
_PREFETCHER = "torch_geometric.loader.prefetch", "PrefetchLoader"
_INDUCING = ("torch_geometric.loader.cluster", "torch_geometric.loader.random_node_loader")

LOSES_EDGES = (
    "This loader keeps the edges between the nodes of a batch. Batches are cut into pieces, each of which keeps only "
    "the edges among its own nodes, so the result is not the plain loop's. To run each batch whole on one process, "
    "pass abreast.data.Batches(loader, size=lambda batch: 1). To use several, take a NeighborLoader."
)


def finisher_of(loader: Any) -> Callable[[Any], Any] | None:
    """What the loader does to a collated batch in the main process, where the features may be on a GPU."""
    modules = {kind.__module__ for kind in type(loader).__mro__}
    return loader.filter_fn if modules.intersection(FINISHING) and not loader.filter_per_worker else None


def without_prefetcher(data: Any) -> Any:
    """The loader in a PrefetchLoader, which only copies batches to a device ahead of time, as abreast does itself."""
    kind = type(data)
    return data.loader if (kind.__module__, kind.__name__) == _PREFETCHER else data


def was_stream(data: Any) -> bool:
    """Whether this is one of the library's loaders that the first release read as a stream."""
    methods = (getattr(type(data), name, None) for name in ("__iter__", "_get_iterator"))
    return without_prefetcher(data) is not data or any(getattr(each, "__module__", "") in FINISHING for each in methods)


def induces_subgraphs(loader: Any) -> bool:
    return any(kind.__module__ in _INDUCING for kind in type(loader).__mro__)
