"""Handles a team that was removed from the stack file: ends its API keys and pauses its workspaces."""

from sandyard.store.connect import Store
from sandyard.store.workspaces.model import Capture, Workspace


def end_keys(store: Store, team: str, now: float) -> None:
    """End all of a team's API keys. They stay ended if a team of that name is added again."""
    for api_key in store.api_keys.of_team(team):
        store.api_keys.end_with_team(api_key, now)


def pause_and_keep(store: Store, workspace: Workspace, now: float) -> None:
    """Pause a running workspace. One that is starting, or taking a checkpoint, is left for the next tick."""
    if workspace.sleeps(now):
        store.pauses.keep_paused(workspace, now)
    elif workspace.state == "running" and store.pauses.ask(workspace, Capture(kind="pause"), now):
        store.inboxes.notify_workspace_changed(workspace.host, workspace.id)


def kill_workspace(store: Store, workspace_id: str, now: float) -> None:
    """End a workspace of a team that was removed from the stack file, for `sandyard kill`.

    Such a team has no API key left to do it with. Any other team's workspace is left alone.
    """
    workspace = store.workspaces.get(workspace_id)
    if workspace is None or workspace.team is None or workspace.team in store.settings.current(max_age=0).teams:
        return
    killed = store.workspaces.kill(workspace_id, workspace.team, now)
    if killed and not killed.is_released:
        store.inboxes.notify_workspace_changed(killed.host, workspace_id)
