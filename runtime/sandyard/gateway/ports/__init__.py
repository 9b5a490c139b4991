"""Passes HTTP and WebSocket requests on to the servers that listen inside a workspace.

Start at `service.PortService`. `access` checks tokens and hides them from the guest, `cookies` keeps workspaces'
cookies apart, `origins` keeps their replies out of other web origins, and `preflight` answers CORS preflights.
"""
