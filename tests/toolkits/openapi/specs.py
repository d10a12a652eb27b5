import yaml

from espy.toolkits import OpenAPIToolkit

# For toolkits that are only looked at. The name is reserved, and nothing is sent to it.
UNUSED = "http://api.invalid"


def toolkit(paths, url=UNUSED, schemas=None, **options):
    """A toolkit, with every method, for `paths` and `schemas`, which may be YAML."""
    paths, schemas = (yaml.safe_load(each) if isinstance(each, str) else each for each in (paths, schemas))
    spec = {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas}}
    return OpenAPIToolkit(spec, base_url=url, **{"methods": "all", **options})


def posting(schema, media_type="application/json", **media):
    return {"/boxes": {"post": {"requestBody": {"content": {media_type: {"schema": schema, **media}}}}}}


def references(node):
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from references(child)


def dangling(schema):
    return {each.removeprefix("#/$defs/") for each in references(schema)} - schema.get("$defs", {}).keys()
