import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from espy import ToolError
from espy.toolkits import OpenAPIToolkit
from tests.toolkits.openapi.specs import dangling, posting, toolkit

FORM = "application/x-www-form-urlencoded"


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def test_a_cyclic_reference_gives_a_finite_schema_that_validates():
    folder = {"type": "object", "properties": {"parent": ref("Folder"), "size": {"type": "integer"}}}
    schema = toolkit(posting(ref("Folder")), schemas={"Folder": folder}).operations[0].parameters
    validator = Draft202012Validator(json.loads(json.dumps(schema)))
    assert not dangling(schema)
    assert validator.is_valid({"parent": {"parent": {"size": 1}}})
    assert not validator.is_valid({"parent": {"parent": {"size": "big"}}})


@pytest.mark.parametrize("width", [1, 9])
def test_long_and_branching_chains_of_references_stay_small(width):
    schemas = {
        f"S{n}": {"properties": {f"p{k}": ref(f"S{n + 1}") for k in range(width)}} for n in range(1200)
    }
    kit = toolkit(posting(ref("S0")), schemas=schemas | {"S1200": {}})
    assert len(json.dumps(kit.operations[0].parameters)) < 1200 * width * 60
    assert len(kit.tools[-1]("boxes")) < 8000


def test_openapi_3_0_keywords_become_json_schema():
    schemas = """
    Base: {required: [id, size], properties: {id: {type: string, readOnly: true}}}
    Box:
      allOf:
      - $ref: '#/components/schemas/Base'
      - properties:
          size: {type: number, minimum: 0, exclusiveMinimum: true, x-unit: cm, required: true}
          colour: {type: string, enum: [red], nullable: true}
          tags: {type: array, items: {pattern: "("}}
    """
    [operation] = toolkit(posting(ref("Box")), schemas=schemas).operations
    assert operation.parameters["required"] == ["size"]
    assert operation.args == {
        "size": {"type": "number", "exclusiveMinimum": 0},
        "colour": {"type": ["string", "null"], "enum": ["red", None]},
        "tags": {"type": "array", "items": {}},
    }


async def test_path_level_parameters_apply_and_can_be_overridden(web):
    paths = """
    /boxes/{id}:
      parameters:
      - {name: id, in: path, required: true, schema: {type: string}}
      - {name: n, in: query, required: true}
      get: {operationId: getBox, parameters: [{name: n, in: query, schema: {type: integer}}]}
    """
    [get_box] = toolkit(paths, web.url).operations
    assert (get_box.name, get_box.parameters["required"], get_box.args["n"]) == (
        "getBox",
        ["id"],
        {"type": "integer"},
    )
    await get_box.run({"id": "a/b?c#d é"})
    assert web.last.target == "/boxes/a%2Fb%3Fc%23d%20%C3%A9"
    for value in ("..", ".", "", "../admin"):
        with pytest.raises(ToolError, match=r"another path|outside the API"):
            await get_box.run({"id": value})
    with pytest.raises(ToolError, match="Unknown argument colour"):
        await get_box.run({"id": "1", "colour": "red"})
    assert len(web.requests) == 1


def test_operations_without_an_id_get_stable_names():
    paths = "'/boxes/{id}': {get: {}, delete: {}}"
    assert [each.name for each in toolkit(paths).operations] == ["get_boxes_by_id", "delete_boxes_by_id"]
    assert [each.name for each in toolkit(paths, methods=["delete"]).operations] == ["delete_boxes_by_id"]
    assert [each.repeatable for each in toolkit(paths).operations] == [True, False]


def test_long_odd_and_repeated_ids_get_legal_distinct_names():
    ids = ["boxes/" + "x" * 70 + ".get", "boxes/" + "x" * 70 + ".put", "a.b", "a_b", "a_b", "a_b", "箱", "袋"]
    names = [
        each.name
        for each in toolkit({f"/{n}": {"get": {"operationId": i}} for n, i in enumerate(ids)}).operations
    ]
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert (len(set(names)), names[3]) == (len(ids), "a_b")


async def test_one_name_in_path_query_and_body_can_be_set_in_each(web):
    body = {"type": "object", "required": ["id"], "properties": {"id": {"type": "integer"}}}
    put = posting(body)["/boxes"]["post"] | {
        "parameters": [{"name": "id", "in": "query"}, {"name": "x[]", "in": "query"}]
    }
    [operation] = toolkit({"/boxes/{id}": {"put": put}}, web.url).operations
    assert set(operation.args) == {"id", "id_query", "x", "body"}
    await operation.run({"id": 1, "body": {"id": 2}})
    assert (web.last.method, web.last.target, json.loads(web.last.body)) == ("PUT", "/boxes/1", {"id": 2})
    await operation.run({"id": 1, "id_query": 3, "x": "y"})
    assert web.last.target == "/boxes/1?id=3&x%5B%5D=y"


async def test_a_form_body_is_sent_as_a_form_by_both_kinds_of_tool(web):
    schema = {"properties": {"label": {"type": "string"}, "size": {"type": "object"}}}
    kit = toolkit(posting(schema, FORM, encoding={"size": {"style": "deepObject"}}), web.url)
    await kit.operations[0].run({"label": "a b"})
    assert (web.last.body, web.last.headers["content-type"]) == (b"label=a+b", FORM)
    await kit.tools[1].run({"url": "/boxes", "data": {"label": "&=", "size": {"w": 1}}})
    assert (web.last.body, web.last.headers["content-type"]) == (b"label=%26%3D&size%5Bw%5D=1", FORM)


async def test_a_file_field_holds_the_arguments_text_and_never_reads_the_disk(web, tmp_path):
    (path := tmp_path / "notes.txt").write_text("private")
    schema = {"properties": {"file": {"type": "string", "format": "binary"}, "tags": {"type": "array"}}}
    await (
        toolkit(posting(schema, "multipart/form-data"), web.url)
        .operations[0]
        .run({"file": str(path), "tags": [1, 2]})
    )
    assert web.last.headers["content-type"].startswith("multipart/form-data; boundary=")
    assert re.search(rb'name="file"; filename="file".*?\r\n\r\n(.*?)\r\n', web.last.body, re.S)[1] == bytes(
        path
    )
    assert re.findall(rb'name="tags"\r\n\r\n(.)', web.last.body) == [b"1", b"2"]


@pytest.mark.parametrize(
    ("schema", "media_type", "value", "sent"),
    [
        ({"type": "array"}, "application/json", [1, "é"], '[1,"é"]'),
        ({"type": "object"}, "application/merge-patch+json", {"a": None}, '{"a":null}'),
        ({"properties": {"a": {}}, "additionalProperties": True}, "application/json", {"b": 1}, '{"b":1}'),
        ({"properties": {"a": {}}}, "application/xml", "<a/>", "<a/>"),
    ],
)
async def test_other_bodies_are_one_argument(web, schema, media_type, value, sent):
    await toolkit(posting(schema, media_type), web.url).operations[0].run({"body": value})
    assert (web.last.body.decode(), web.last.headers["content-type"]) == (sent, media_type)


LIST, OBJECT = ["a", "b,c"], {"x": 1, "y": True}


@pytest.mark.parametrize(
    ("parameter", "value", "target"),
    [
        ("in: query", LIST, "/b?v=a&v=b%2Cc"),
        ("in: query", OBJECT, "/b?x=1&y=true"),
        ("in: query", False, "/b?v=false"),
        ("in: query, explode: false", LIST, "/b?v=a,b%2Cc"),
        ("in: query, explode: false", OBJECT, "/b?v=x,1,y,true"),
        ("in: query, style: spaceDelimited", LIST, "/b?v=a%20b%2Cc"),
        ("in: query, style: pipeDelimited", LIST, "/b?v=a%7Cb%2Cc"),
        ("in: query, style: deepObject", OBJECT, "/b?v%5Bx%5D=1&v%5By%5D=true"),
        ("in: query, content: {application/json: {}}", {"x": 1}, "/b?v=%7B%22x%22%3A1%7D"),
        ("in: path", LIST, "/b/a,b%2Cc"),
        ("in: path, explode: true", OBJECT, "/b/x=1,y=true"),
        ("in: path, style: label, explode: true", LIST, "/b/.a.b%2Cc"),
        ("in: path, style: matrix", LIST, "/b/;v=a,b%2Cc"),
        ("in: path, style: matrix, explode: true", OBJECT, "/b/;x=1;y=true"),
    ],
)
async def test_parameters_are_written_in_their_style(web, parameter, value, target):
    path = "/b/{v}" if "path" in parameter else "/b"
    kit = toolkit(f"'{path}': {{get: {{parameters: [{{name: v, {parameter}}}]}}}}", web.url)
    await kit.operations[0].run({"v": value})
    assert web.last.target == target


async def test_header_and_cookie_arguments_stay_text_and_never_replace_the_users(web):
    names = [
        ("X-Tag", "header"),
        ("X-Key", "header"),
        ("Host", "header"),
        ("theme", "cookie"),
        ("sid", "cookie"),
    ]
    paths = {"/b?beta=true": {"get": {"parameters": [{"name": name, "in": place} for name, place in names]}}}
    [operation] = toolkit(paths, web.url, headers={"x-key": "test-key", "Cookie": "sid=1"}).operations
    assert set(operation.args) == {"X-Tag", "theme"}
    await operation.run({"X-Tag": ["a", "b"], "theme": "x; sid=2"})
    assert (web.last.target, web.last.headers["x-tag"]) == ("/b?beta=true", "a,b")
    assert web.last.headers["cookie"] == "sid=1; theme=x%3B%20sid%3D2"
    with pytest.raises(ToolError, match="one line"):
        await operation.run({"X-Tag": "a\r\nX-Key: mine"})


async def test_swagger_2_bodies_forms_and_collections(web):
    spec = """
    swagger: "2.0"
    basePath: /v1
    paths:
      /boxes:
        post: {parameters: [{name: box, in: body, schema: {type: object}}]}
        get:
          parameters:
          - {name: a, in: query, type: array, items: {type: integer}}
          - {name: b, in: query, type: array, collectionFormat: multi}
      /labels: {post: {parameters: [{name: text, in: formData, type: string, required: true}]}}
    """
    web.on("/spec", spec)
    with_host = yaml.safe_load(spec) | {"host": web.url.removeprefix("http://"), "schemes": ["http"]}
    for source in (f"{web.url}/spec", with_host):
        post, get, label = OpenAPIToolkit(source).operations
        await post.run({"box": {"size": 1}})
        assert (web.last.target, web.last.body) == ("/v1/boxes", b'{"size":1}')
        assert web.last.headers["content-type"] == "application/json"
        await get.run({"a": [1, 2], "b": [3, 4]})
        assert web.last.target == "/v1/boxes?a=1,2&b=3&b=4"
        await label.run({"text": "a b"})
        assert (web.last.body, web.last.headers["content-type"]) == (b"text=a+b", FORM)
