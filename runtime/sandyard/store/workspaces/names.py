"""The names that teams give their workspaces."""

from sandyard.store.dynamo.table import Item, Table, key


def _key(team: str, name: str) -> Item:
    return key(f"workspace-name#{team}#{name}")


class WorkspaceNames:
    """Maps a name to the workspace that last had it, which may have ended. Hold the name's lease to change it."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def find(self, team: str, name: str) -> str | None:
        item = self._table.get(_key(team, name))
        return str(item["id"]) if item else None

    def give(self, team: str, name: str, workspace_id: str) -> None:
        self._table.put(_key(team, name) | {"id": workspace_id})
