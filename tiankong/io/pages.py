"""Render the HTML pages in `templates/`, which load no resources and run no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

ENVIRONMENT = Environment(
    loader=PackageLoader("tiankong"), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


def render_template(template_name: str, /, **variables: object) -> str:
    return ENVIRONMENT.get_template(template_name).render(variables)
