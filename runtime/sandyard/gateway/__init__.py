"""The gateway: the unprivileged process on each host through which clients reach workspaces.

Start at `server.Gateway.handle`. It finds a request's workspace (`routing`), has a `Service` authorize it, waits until
the workspace is ready (`ready_waiter`), and then relays it to the workspace's host (`relay`) or serves it here.

- `envd/` serves the protocol of E2B's SDKs.
- `daytona/` serves the protocol of Daytona's SDKs.
- `ports/` passes requests on to the servers inside a workspace.
- `operations/` runs commands and uses files through the guest agent, for any protocol, and traces them.
"""
