"""E2B's routes for finding, listing, tagging and deleting templates."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import unquote

from aws_lambda_powertools.event_handler import ALBResolver

from sandyard.scheduler.errors import ApiError
from sandyard.scheduler.routes.context import Reply, reply
from sandyard.scheduler.routes.e2b.templates import replies
from sandyard.scheduler.routes.e2b.templates.context import TemplateContext
from sandyard.scheduler.routes.e2b.templates.requests import (
    AssignTags,
    BuildsQuery,
    RemoveTags,
    TemplatesQuery,
    UpdateTemplate,
)
from sandyard.scheduler.templates.lookup import DEFAULT_TAG, TemplateBuilds, no_such_template, split_reference
from sandyard.scheduler.templates.submit import assign_tags, checked_tags, delete_template, remove_tags
from sandyard.spec.runtime.templates import display_name
from sandyard.store.templates.records import Template

PAGE = 100
# `e2b template list` reads one page only. This many fit in the load balancer's 1 MB.
SINGLE_PAGE = 1000
_MAX_BUILDS_EXAMINED = 500
_PARALLEL = 16


class TemplateRoutes(TemplateContext):
    """The routes under `/templates` that build nothing."""

    def register(self, app: ALBResolver) -> None:
        app.get("/templates")(lambda: self._list(SINGLE_PAGE))
        app.get("/v2/templates")(lambda: self._list(PAGE))
        app.get("/templates/aliases/<alias>")(self._find_alias)
        app.post("/templates/tags")(self._assign_tags)
        app.delete("/templates/tags")(self._remove_tags)
        app.get("/templates/<id_or_name>")(self._info_with_builds)
        app.get("/v2/templates/<id_or_name>")(self._info)
        app.get("/templates/<id_or_name>/builds")(self._list_builds)
        app.get("/templates/<id_or_name>/tags")(self._list_tags)
        app.delete("/templates/<id_or_name>")(self._delete)
        for version in ("", "/v2"):
            app.patch(f"{version}/templates/<id_or_name>")(self._update)

    def _list(self, default_limit: int) -> Reply:
        team, query = self.caller().team, self.query(TemplatesQuery)
        limit = query.limit or default_limit
        found = list(islice(self.store.templates.of_team(team, query.next_token), limit + 1))
        with ThreadPoolExecutor(_PARALLEL) as pool:
            page = list(pool.map(partial(replies.listed, self.store), found[:limit]))
        return reply(200, page, {"x-next-token": display_name(found[limit - 1].id)} if len(found) > limit else None)

    def _find_alias(self, alias: str) -> Reply:
        """Answer whether the team has an image or a built template of this name. After a 404, clients build it."""
        team, alias = self.caller().team, unquote(alias)
        if alias in self.store.settings.current().teams[team].images:
            return reply(200, {"templateID": alias, "public": True})
        name, tag = split_reference(team, alias)
        builds = TemplateBuilds(self.store, self.template(team, name))
        if tag is not None:
            builds.resolve(tag)
        elif not any(builds.good(each.version) for each in self.store.templates.assignments(builds.template)):
            raise no_such_template(alias)
        return reply(200, {"templateID": builds.template.id, "public": False})

    def _info(self, id_or_name: str) -> Reply:
        return reply(200, replies.detail(self.store, self.template(self.caller().team, id_or_name)))

    def _info_with_builds(self, id_or_name: str) -> Reply:
        template = self.template(self.caller().team, id_or_name)
        page, headers = self._page_of_builds(template)
        return reply(200, replies.listed(self.store, template) | {"builds": page}, headers)

    def _list_builds(self, id_or_name: str) -> Reply:
        return reply(200, *self._page_of_builds(self.template(self.caller().team, id_or_name)))

    def _page_of_builds(self, template: Template) -> tuple[list[dict[str, Any]], dict[str, str] | None]:
        query, builds = self.query(BuildsQuery), TemplateBuilds(self.store, template)
        tags, last = builds.tags(), ""
        page: list[dict[str, Any]] = []
        for examined, request in enumerate(self.store.templates.requests(template, query.next_token)):
            if len(page) == query.limit or examined == _MAX_BUILDS_EXAMINED:
                return page, {"x-next-token": last}
            entry = replies.build(request, builds.outcome(request.version))
            entry["tags"] = sorted(tag for tag, assignment in tags.items() if assignment.request == request.id)
            has_status = not query.statuses or entry["status"] in query.statuses
            if has_status and (not query.tags or set(query.tags) & set(entry["tags"])):
                page.append(entry)
            last = request.id
        return page, None

    def _list_tags(self, id_or_name: str) -> Reply:
        tags = TemplateBuilds(self.store, self.template(self.caller().team, id_or_name)).tags()
        return reply(200, [replies.tag(tags[name]) for name in sorted(tags)])

    def _assign_tags(self) -> Reply:
        team, body = self.caller().team, self.body(AssignTags)
        (name, target), tags = split_reference(team, body.target), checked_tags(body.tags)
        builds, target = TemplateBuilds(self.store, self.template(team, name)), target or DEFAULT_TAG
        assignment = builds.tagged(target)
        request = builds.request(assignment.request if assignment else target)
        if request is None or request.version is None or not builds.good(request.version):
            raise builds.no_such_build(target)
        assign_tags(self.store, builds.template, tags, request.id, request.version, time.time())
        return reply(201, {"buildID": request.id, "tags": tags})

    def _remove_tags(self) -> Reply:
        team, body = self.caller().team, self.body(RemoveTags)
        remove_tags(self.store, self.template(team, body.name), checked_tags(body.tags), time.time())
        return reply(204)

    def _update(self, id_or_name: str) -> Reply:
        template = self.template(self.caller().team, id_or_name)
        if self.body(UpdateTemplate).public:
            raise ApiError(400, "public: a template is its team's alone; to share it, make it an image of the stack")
        return reply(200, {"names": [display_name(template.id)]})

    def _delete(self, id_or_name: str) -> Reply:
        """Delete a template or a snapshot, for which E2B has one route."""
        team, wanted, now = self.caller().team, unquote(id_or_name)[:200], time.time()
        if wanted in self.store.settings.current().teams[team].images:
            raise ApiError(400, f"{wanted!r} is an image: to remove it, take it out of the stack file")
        if snapshot := self.store.checkpoints.find_snapshot(team, wanted):
            self.store.checkpoints.mark_deleted(snapshot, now)
        else:
            delete_template(self.store, self.template(team, id_or_name), now)
        return reply(204)
