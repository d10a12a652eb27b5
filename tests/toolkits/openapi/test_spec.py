import json
import warnings

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from espy.toolkits import OpenAPIToolkit
from tests.rounds import rounds
from tests.toolkits.openapi.specs import UNUSED, dangling, posting, toolkit

HEAD = "openapi: 3.0.3\npaths:\n  /boxes:\n    get:\n      parameters:\n"
QUERY = HEAD + "      - {name: q, in: query, schema: %s}\n"


@pytest.fixture
def load(tmp_path):
    def load(content, name="spec.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return OpenAPIToolkit(tmp_path / name, base_url=UNUSED)

    return load


def test_dates_and_words_stay_as_written(load):
    words = "[yes, no, on, 007, 1:30, =]"
    schema = f"{{type: string, default: 2030-01-02, example: 2030-01-02T03:04:05Z, enum: {words}}}"
    assert load(QUERY % schema).operations[0].args["q"] == {
        "type": "string",
        "default": "2030-01-02",
        "examples": ["2030-01-02T03:04:05Z"],
        "enum": ["yes", "no", "on", "007", "1:30", "="],
    }


def test_other_scalars_anchors_and_merges_are_read(load):
    text = (
        "x-base: &base {type: number, minimum: 1}\n"
        + QUERY % "{<<: *base, minimum: -2, enum: [1e3, '1', !!str 2, true, ~]}"
    )
    assert load(text).operations[0].args["q"] == {
        "type": "number",
        "minimum": -2,
        "enum": [1000, "1", "2", True, None],
    }


def test_quoted_numbers_and_accented_ids_are_understood(load):
    [operation] = load(QUERY % "{minimum: '1'}" + "      operationId: créerBoîte").operations
    assert (operation.name, operation.args) == ("creerBoite", {"q": {"minimum": 1}})


def test_a_dict_from_another_yaml_loader_works_and_is_left_alone():
    text = QUERY % "{default: 2030-01-02}" + "      responses: {200: {description: fine}}"
    spec = yaml.safe_load(text)
    assert OpenAPIToolkit(spec, base_url=UNUSED).operations[0].args == {"q": {"default": "2030-01-02"}}
    assert spec == yaml.safe_load(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("as_json", [False, True])
def test_a_spec_loads_the_same_however_it_was_saved(load, encoding, as_json):
    text = QUERY % "{description: café}"
    text = json.dumps(yaml.safe_load(text), indent="\t", ensure_ascii=False) if as_json else text
    assert load(text.replace("\n", "\r\n").encode(encoding)).operations[0].args == {
        "q": {"description": "café"}
    }


def bomb(entry):
    lines = [f"a{n}: &a{n} {entry % ', '.join([f'*a{n - 1}'] * 9)}" for n in range(1, 12)]
    return "\n".join([HEAD, "a0: &a0 {k: lol}", *lines])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (bomb("[%s]"), "aliases expand"),
        (bomb("{<<: [%s]}"), "aliases expand"),
        (f"{HEAD}a: &a {'x' * 50_000}\nb: [{'*a, ' * 5000}]", "aliases expand"),
        ("a: &a [*a]", "names no anchor"),
        ("a: " + "[" * 100_000, "nest"),
        ("[" * 100_000, "nested more than"),
        ("[" * 300 + "]" * 300, "nested more than"),
        (
            HEAD + "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200)),
            "nested more than",
        ),
        ("", "no 'openapi' or 'swagger'"),
        ("<!doctype html><title>Docs</title>", "not a page about it"),
        ('{"name": "left-pad"}', "no 'openapi' or 'swagger'"),
        ("swagger: '1.2'\npaths: {}", "version is 1.2"),
        ("openapi: 3.1.0", "no 'paths'"),
        (b"\x89PNG\r\n\x1a\n\0", "not UTF-8"),
        ("a: 1\n\tb: 2", "line 2"),
        ('{"a": 1,\n "b" 2}', "line 2"),
        ("a: {{ value }}", "not text"),
        ("a: 1\n---\nb: 2", "2 YAML documents"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_what_is_no_spec_is_refused_with_the_reason(load, content, reason):
    with pytest.raises(ValueError, match=f"spec.yaml as an OpenAPI spec: .*{reason}"):
        load(content)


def test_a_huge_missing_or_expanding_source_is_refused(tmp_path, web):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**30)
    web.on("/gone", status=404)
    circle = {"openapi": "3.0.0"}
    circle["paths"] = circle
    cases = [
        (tmp_path / "huge.json", "limit of 64 MiB"),
        (tmp_path / "no.json", "no such file"),
        (HEAD, "Parse this"),
    ]
    cases += [
        (f"{web.url}/gone?key=secret", "HTTP 404"),
        (circle, "itself"),
        (yaml.safe_load(bomb("[%s]")), "expand"),
    ]
    for source, reason in cases:
        with pytest.raises(ValueError, match=reason) as error:
            OpenAPIToolkit(source, base_url=UNUSED)
        assert "secret" not in str(error.value)


def test_references_reach_files_in_the_specs_folder(load, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "my box.yaml").write_text("a/b: {type: array, items: {$ref: 'size.json'}}")
    (tmp_path / "parts" / "size.json").write_text('{"type": "integer"}')
    [operation] = load(QUERY % "{$ref: 'parts/my%20box.yaml#/a~1b'}").operations
    assert operation.args["q"] == {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize(
    "reference", ["../out.yaml", "%2e%2e/out.yaml", "link.yaml", "{out}", "file://{out}", "{web}/a"]
)
def test_references_reach_nothing_outside_the_folder(load, tmp_path, web, reference):
    out = tmp_path / "out.yaml"
    out.write_text("description: private")
    (tmp_path / "api").mkdir()
    (tmp_path / "api" / "link.yaml").symlink_to(out)
    text = QUERY % f"{{$ref: '{reference.format(out=out, web=web.url)}'}}"
    with pytest.raises(ValueError, match="outside the spec's own folder"):
        load(text, "api/spec.yaml")
    with pytest.raises(ValueError, match="has no folder or origin"):
        OpenAPIToolkit(yaml.safe_load(text), base_url=UNUSED)
    assert web.requests == []


async def test_references_reach_the_specs_origin_and_no_other(web, other, tmp_path):
    (tmp_path / "a.yaml").write_text("type: integer")
    web.on("/size.yaml", "type: integer")
    web.on("/away", status=302, location=f"{other.url}/a")
    web.on("/docs/spec", QUERY % "{$ref: '../size.yaml'}")
    assert OpenAPIToolkit(f"{web.url}/docs/spec").operations[0].args == {"q": {"type": "integer"}}
    for reference in (
        f"{other.url}/a",
        other.url.removeprefix("http:"),
        "/away",
        (tmp_path / "a.yaml").as_uri(),
    ):
        web.on("/docs/spec", QUERY % f"{{$ref: '{reference}'}}")
        with pytest.raises(ValueError, match="origin"):
            OpenAPIToolkit(f"{web.url}/docs/spec")
    assert other.requests == []


def test_headers_go_with_the_request_for_a_spec_only_on_the_apis_origin(web, other):
    web.on("/spec", HEAD)
    for base_url in (web.url, other.url, None):
        OpenAPIToolkit(f"{web.url}/spec", base_url=base_url, headers={"X-Key": "test-key"})
    assert [request.headers["x-key"] for request in web.requests] == ["test-key", None, None]


def test_a_broken_reference_is_named_and_the_rest_works():
    with pytest.warns(UserWarning, match="#/nowhere"):
        kit = toolkit(posting({"properties": {"a": {"$ref": "#/nowhere"}, "b": {"type": "string"}}}))
    assert kit.operations[0].args == {"a": {}, "b": {"type": "string"}}


SEED = yaml.safe_load("""
openapi: 3.0.3
servers: [{url: 'http://{host}', variables: {host: {default: api.invalid}}}]
paths:
  /boxes/{id}:
    parameters:
    - {$ref: '#/x/id'}
    - {name: f, in: formData, type: array}
    - {name: q, in: query, content: {a/json: {}}}
    post:
      operationId: box
      tags: [box]
      consumes: [text/plain]
      requestBody:
        content: {multipart/form-data: {schema: {$ref: '#/x/Box'}, encoding: {a: {style: form}}}}
      responses: {'200': {content: {text/plain: {schema: {items: {$ref: '#/x/Box'}}}}}}
x:
  id: {name: id, in: path, schema: {type: string, enum: [a], nullable: true, pattern: a}}
  Box:
    allOf: [{required: [a]}]
    properties: {a: {oneOf: [{$ref: '#/x/Box'}]}, b: {minimum: 1, type: [array]}}
""")
KEYWORDS = "$ref type items allOf anyOf enum name in body path schema get required properties readOnly null"
WORDS = st.sampled_from([*KEYWORDS.split(), "#", "#/x/Box", "#/x/id", "#/servers/0", "<<", "", "{", "("])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


def slots(node):
    for key, child in (
        node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    ):
        yield node, key
        yield from slots(child)


def check_loads_or_is_refused(source):
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            kit = OpenAPIToolkit(source, methods="all")
    except ValueError as error:
        assert "spec" in str(error)
        return
    for operation in kit.operations:
        Draft202012Validator.check_schema(json.loads(json.dumps(operation.parameters, allow_nan=False)))
        assert not dangling(operation.parameters)
    assert kit.tools[-1]("boxes")


@settings(derandomize=True, max_examples=rounds(60, 200), deadline=None, database=None)
@given(
    st.booleans(), st.lists(st.tuples(st.integers(0, 999), st.none() | WORDS, JUNK), min_size=1, max_size=4)
)
def test_a_damaged_spec_gives_valid_schemas_or_a_refusal(swagger, edits):
    spec = json.loads(json.dumps(SEED))
    if swagger:
        spec |= {"swagger": spec.pop("openapi") and "2.0", "host": "api.invalid", "schemes": ["http"]}
    for at, new_key, junk in edits:
        places = list(slots(spec))
        node, key = places[at % len(places)]
        node[new_key if new_key and isinstance(node, dict) else key] = junk
    check_loads_or_is_refused(spec)


@settings(derandomize=True, max_examples=rounds(50, 150), deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 9999), st.text("&*a!<:-?[]{},'\"|#%\n \t\0é", max_size=4)), max_size=3)
)
def test_damaged_yaml_gives_valid_schemas_or_a_refusal(tmp_path_factory, edits):
    text = yaml.safe_dump(SEED)
    for at, insert in edits:
        text = text[: at % len(text)] + insert + text[at % len(text) + 1 :]
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(text, encoding="utf-8")
    check_loads_or_is_refused(path)
