"""Daytona's API, as version 0.x of its SDKs speaks it. Its paths, request bodies and reply shapes are all here.

`sandboxes` creates, finds, stops and deletes; `options` changes a sandbox's settings; `snapshots` builds and lists what
sandboxes start from. `unsupported` says what to use in place of the rest. The toolbox is in `gateway.daytona`.
"""
