import json
import re

import pytest
import yaml

from dev import ROOT
from dev.generate import generated_files
from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.documents import read_documents
from stagewire_operator.api.manifest import read_pipelines
from stagewire_operator.api.quantities import parse_duration, parse_size
from tests.specs import ACCEPTED, REFUSED, manifest, with_edge, with_stage

CHAT = (ROOT / "examples/chat/pipeline.yaml").read_text()


def read(document):
    return read_pipelines(yaml.dump(document).encode())


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(case):
    (pipeline,) = read(ACCEPTED[case])
    assert len(pipeline.spec.stages) == len(ACCEPTED[case]["spec"]["stages"])


@pytest.mark.parametrize("case", REFUSED)
def test_refused_with_the_field_named(case):
    document, message = REFUSED[case]
    with pytest.raises(InvalidSpec, match=re.escape(message)):
        read(document)


def test_defaults():
    spec = read(manifest())[0].spec
    (edge,) = spec.edges
    assert (edge.payload_size, edge.in_flight, edge.ttl) == ("64Mi", 4, "300s")
    assert (spec.stages[0].replicas, spec.drain_timeout) == (1, "300s")


def test_quantities():
    assert [parse_size(size) for size in (5, "5", "1.5Ki", "2M", "0.5Gi")] == [
        5,
        5,
        1536,
        2_000_000,
        1 << 29,
    ]
    assert [parse_duration(text) for text in ("1h30m", "1.5s", "20ms")] == [5400, 1.5, 0.02]


@pytest.mark.parametrize(
    "data",
    [
        CHAT.replace("\n", "\r\n").encode(),
        CHAT.encode("utf-8-sig"),
        CHAT.encode("utf-16"),
        f"---\nkind: Service\n---\n# nothing\n---\n{CHAT}---\n".encode(),
        json.dumps(yaml.safe_load(CHAT), indent="\t").encode(),
        yaml.dump(
            {"kind": "List", "items": [yaml.safe_load(CHAT) | {"status": {"x": 1}}]}
        ).encode(),
        b'{"kind": "Service"}\n' + json.dumps(yaml.safe_load(CHAT)).encode(),
        b'{"kind": "Service"}\n---\n' + json.dumps(yaml.safe_load(CHAT)).encode(),
        json.dumps(yaml.safe_load(CHAT), separators=",:").replace("/", "\\/").encode("utf-16"),
        b"kind: Service\n---\n" + CHAT.encode("utf-8-sig"),
        CHAT.replace("kind: StagePipeline", "kind:\tStagePipeline\t").encode(),
        f"kind: !Sub Service\na: &x !If [1]\nb: &x 2\nb: 3\n---\n{CHAT}".encode(),
    ],
    ids=[
        *("crlf", "bom", "utf-16", "among others", "json", "kubectl get", "json stream"),
        *("json documents", "compact json", "joined files", "tabs", "another kind's liberties"),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(data):
    assert read_pipelines(data) == read_pipelines(CHAT.encode())


def env(value):
    return with_stage(
        template={"spec": {"containers": [{"name": "m", "env": [{"name": "X", "value": value}]}]}}
    )


TEXTS = "é 😀", "😀😀 a/b\t😀", "\\😀", r"\ud83d\ude00", '"😀"} {"', "\U0010ffff"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize(
    ("indent", "between"), [(None, ""), (None, "\n"), ("\t", "\r\n"), (2, " ")]
)
def test_json_is_read_as_a_json_parser_reads_it(encoding, escaped, indent, between):
    documents = [{"😀": [text, {text: text}]} for text in TEXTS]
    dumped = (json.dumps(each, ensure_ascii=escaped, indent=indent) for each in documents)
    text = between.join(dumped).replace("/", "\\/")
    assert read_documents(text.encode(encoding)) == documents


def test_a_line_separator_in_a_json_string_is_kept():
    document = {"a": "b \x85 c \u2028 d \u2029 e"}
    assert read_documents(json.dumps(document, ensure_ascii=False).encode()) == [document]


def test_a_surrogate_pair_is_an_escape_only_in_double_quotes():
    pair = r"\uD83D\uDE00"
    text = f'# é 😀 "\r\na: {pair}\r\nb: \'"{pair}"\'\nc: |-\n  "{pair}"\nd: "{pair}"\n'
    quoted = f'"{pair}"'
    assert read_documents(text.encode()) == [{"a": pair, "b": quoted, "c": quoted, "d": "😀"}]


def test_scalars_are_read_as_kubectl_reads_them():
    for text in ("2024-01-02", "22:22", "=", "1.2.3e4", "123e4567", "!!python/name:os.system os"):
        data = yaml.dump(env("VALUE")).replace("VALUE", text).encode()
        assert (
            read_pipelines(data)[0].spec.stages[0].template
            == env(text.split()[-1])["spec"]["stages"][0]["template"]
        )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[089, 0o17, 017, -1e4, .5e3]", [89, 15, 15, -10000, 500]),
        ("{a: 8, <<: {a: 1}}", {"a": 1}),
        ("{<<: [{a: 1, b: 2}, {b: 3, c: 4}], a: 8}", {"a": 8, "b": 2, "c": 4}),
    ],
)
def test_numbers_and_merges_are_read_as_kubectl_reads_them(text, value):
    assert read_documents(text.encode()) == [value]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MISLABELLED = with_stage(
    template={"metadata": {"labels": {"model": "org/m"}}, "spec": {"containers": [{"name": "m"}]}}
)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no document with kind: StagePipeline"),
        (b"a: ]", "line 1: not valid YAML"),
        (b"a: 1\na: 2\nkind: StagePipeline", "line 2: not valid YAML: the key 'a' appears twice"),
        (b'{"a": 1, "a": 2, "kind": "StagePipeline"}', "the key 'a' appears twice"),
        (b'{"a": "\\ud800"}', "not valid YAML: an escape is half a surrogate pair"),
        (b'{"a": "\\ude00\\ud83d"}', "half a surrogate pair"),
        (b'{"a": "\\\\ud83d\\ude00"}', "half a surrogate pair"),
        (b'{"a": "\\ud83d\\udexx"}', "line 1: not valid YAML"),
        (b"[1]\n[2]", "line 2: not valid YAML: put a line with --- between documents"),
        (b'{"a": 1}\n{"a": 2}\n{"a": ]}', "line 3: not valid YAML"),
        (b"a: {b: 1} {c: 2}", "line 1: not valid YAML"),
        (b'[{"b": 1}\n{"c": 2}]', "line 2: not valid YAML: did not find expected ','"),
        (yaml.dump(with_edge(**{"ttl:5s": None})).encode(), "put a space after the colon"),
        (b"a:\n\tb: 1", "line 2: not valid YAML: indent with spaces"),
        (b"kind: StagePipeline", "apiVersion: expected stagewire.dev/v1alpha1, found nothing"),
        (yaml.dump(with_edge(**{"a\nb": 1})).encode(), "edges[0].'a\\nb': unknown field"),
        (yaml.dump(MISLABELLED).encode(), "template.metadata.labels.model: expected up to 63"),
        (b"<<: 1", "only a mapping can be merged"),
        (b"a: \xe9", "save the file as UTF-8"),
        (b"a: !!bool maybe", "line 1: not valid YAML: 'maybe' is no bool"),
        (b"a: !!int ''", "line 1: not valid YAML: '' is no int"),
        (CHAT.replace("name: front", "name: n").encode(), "found false (quote words such as y, n"),
        (BOMB.encode(), "anchors are expanded"),
        (b"[" * 100_000, "nested too deeply"),
        (CHAT.replace("v1alpha1", "v1").encode(), "apiVersion: expected"),
        (
            yaml.dump(env(8000)).encode(),
            "containers[0].env[0].value: Expected `str`, got `int`; put",
        ),
        (yaml.dump(with_edge(payloadSize="64Ti")).encode(), "over the limit"),
    ],
    ids=range(27),
)
def test_a_bad_file_gets_its_cause(data, message):
    with pytest.raises(InvalidSpec, match=re.escape(message)):
        read_pipelines(data)


def test_generated_files_are_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert not stale, "run `make generate`"
