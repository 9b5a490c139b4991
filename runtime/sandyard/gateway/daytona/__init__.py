"""Daytona's toolbox: the protocol with which its SDKs run commands and use files, git and terminals.

Start at `service.ToolboxService`. `routes` lists the handlers, which translate to `gateway.operations`. The gateway
keeps no state for them: sessions and terminals live in the workspace, and so pause, move and fork with it.
"""
