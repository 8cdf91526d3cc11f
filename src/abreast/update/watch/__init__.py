"""Watching the first batches that are cut, to warn of a step whose result differs from the plain loop's."""
