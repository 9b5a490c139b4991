"""AWS's APIs, served by moto. Only the cloud's own process imports moto.

Start at `api`, the endpoint that every call arrives at. A call passes `faults`, `iam` and `deduplication`, and is
answered by `fast_paths`, moto (with `patches`), `extra_services`, `cloudfront` or `invoke`. `account` then has `read`
work out what is now deployed.
"""
