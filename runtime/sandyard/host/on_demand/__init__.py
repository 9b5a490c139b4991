"""Lets a workspace run before its snapshot's download has ended.

`server.py` is a FUSE process for one workspace. It reads the snapshot's files through `snapshot_file.py`, which asks
the host's fetcher for what has not arrived, and keeps the workspace's writes apart from them in `overlay.py`.
`source.py` describes a snapshot to it. The fetcher is in `snapshot_cache`, and the mount in `drivers/on_demand.py`.

The server must start quickly, so this package imports only mfusepy and the standard library.
"""
