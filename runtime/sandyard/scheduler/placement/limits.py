"""Checks a create's size and network options against what the stack file allows its team."""

from sandyard.scheduler.errors import ApiError
from sandyard.spec.egress.decision import never_granted
from sandyard.spec.egress.policy import EgressPolicy, Grantee
from sandyard.spec.egress.restriction import NetworkRestriction
from sandyard.spec.runtime.settings import TeamSettings
from sandyard.store.images.builds import Version


def check_size(
    team: TeamSettings, version: Version, cpus: int | None, memory_mib: int | None, fields: tuple[str, str]
) -> None:
    """Refuse a size that exceeds both the team's limit and the version's own. `fields` name the two in the message."""
    for field, asked, most, limit in [
        (fields[0], cpus, max(team.max_cpus or 0, version.cpus), "max_cpus"),
        (fields[1], memory_mib, max(team.max_memory_mib or 0, version.memory_mib), "max_memory"),
    ]:
        if asked and asked > most:
            raise ApiError(
                400, f"{field}: this team may ask for {most} at most; the stack file's quota.{limit} raises that"
            )


def check_narrows(restriction: NetworkRestriction, policy: EgressPolicy, team: str, field: str) -> None:
    """Refuse an allowed name that the team could not reach anyway."""
    if names := never_granted(policy, Grantee("team", team), restriction):
        fix = "it can only narrow the team's `access` in the stack file"
        raise ApiError(400, f"{field}: nothing granted to team {team} covers {', '.join(names[:5])}; {fix}")
