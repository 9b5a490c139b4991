"""Traces: the tamper-evident log of what each workspace did. Start at `events`, which has the format.

`feed` carries events to the host's collector, `masking` removes secrets from them, and `bucket` stores them in S3.
`archives` and `open_chain` read part of one, after and before the tick has compacted it.
"""
