"""The base class of the groups of template routes."""

from urllib.parse import unquote

from sandyard.scheduler.routes.context import Routes
from sandyard.scheduler.templates.lookup import find_template, no_such_template, split_reference
from sandyard.store.templates.records import Template


class TemplateContext(Routes):
    """A group of routes whose paths name a template."""

    def template(self, team: str, id_or_name: str) -> Template:
        """Return one of the team's templates, or raise a 404, which is the same for another team's."""
        name, tag = split_reference(team, unquote(id_or_name))
        if tag is not None or (template := find_template(self.store, team, name)) is None:
            raise no_such_template(unquote(id_or_name))
        return template
