"""Ranks that are threads of one process: "dp", "ddp2", and the cores of older TPUs."""
