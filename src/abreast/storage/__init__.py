"""Where a run's files are: a folder, a mounted bucket, or an object store that fsspec reaches by URL.

`paths` has the operations that work on all three, `claims` keeps a second job out, and `mirror` lets a log grow where
nothing can be appended. None of it imports torch.
"""
