"""Files as people type and save them."""

import codecs

import pytest

from xla_orch import ConfigError
from xla_orch.experiments._config import load_experiment

CLEAN = """\
name: café
entry: idle:run
cluster: {platform: gpu, devices: 1000, cache_size: 10737418240, step_timeout: 90}
params:
  lr: 0.0001
  shuffle: false
  a: {x: 1, y: 2}
  b: {x: 1, y: 3}
"""
TYPED = {
    "exponent": CLEAN.replace("0.0001", "1e-4"),
    "capital exponent": CLEAN.replace("0.0001", "1.E-04"),
    "underscore": CLEAN.replace("1000", "1_000"),
    "quoted number": CLEAN.replace("1000", '"1000"'),
    "capitals": CLEAN.replace("gpu", "GPU").replace("false", "No"),
    "size": CLEAN.replace("10737418240", "10GiB"),
    "spaced size": CLEAN.replace("10737418240", "10 gib"),
    "duration": CLEAN.replace("90", "1m30s"),
    "clock": CLEAN.replace("90", "0:01:30"),
    "markers": f"---\n{CLEAN}...\n",
    "trailing blanks": CLEAN.replace("\n", " \t\n"),
    "anchors": CLEAN.replace("a: {", "a: &a {").replace("b: {x: 1,", "b: {<<: *a,"),
    "anchor section": "x-one: &one 1\n" + CLEAN.replace("x: 1", "x: *one"),
}
SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-8 mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16 le": codecs.BOM_UTF16_LE + CLEAN.encode("utf-16-le"),
    "utf-16 be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 no mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
}
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]\n" for i in range(1, 12)
)
REFERENCE_BOMB = "params:\n  a0: x\n" + "".join(
    f"  a{i}: " + f"${{params.a{i - 1}}}" * 10 + "\n" for i in range(1, 12)
)


@pytest.mark.parametrize("form", [*TYPED, *SAVED])
def test_gives_the_same_case_as_a_clean_file(write, form):
    [clean] = load_experiment(write("clean.yaml", CLEAN)).cases
    [other] = load_experiment(write("other.yaml", (TYPED | SAVED)[form])).cases
    assert other.config == clean.config
    assert other.fingerprint == clean.fingerprint
    assert clean.config["name"] == "café"
    assert clean.params["lr"] == 1e-4


def test_only_what_looks_like_a_number_becomes_one(load):
    text = 'params: {a: 010, b: "1e-4", c: 2024-01-02, d: 1.2.3, e: 0x10, on: 1, f: !!str 5}'
    params = {"a": 10, "b": "1e-4", "c": "2024-01-02", "d": "1.2.3", "e": 16, "on": 1, "f": "5"}
    assert load(text).cases[0].params == params


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params:\n  lr: 1\n  lr: 2", r"exp.yaml:4: lr: duplicate key, first set at exp.yaml:3"),
        ("params:\n\tlr: 1", r"exp.yaml:3: a tab in the indent"),
        ("params:\n  a: 1\n\tlr: 1", r"exp.yaml:4: a tab in the indent"),
        ("params:\n\u00a0\u00a0lr: 1", r"exp.yaml:3: a non-breaking"),
        ("parms: {}", r"exp.yaml:2: parms: unknown key. Did you mean 'params'\?"),
        ("cluster:\n  device: 2", r"exp.yaml:3: cluster.device: unknown key. .*'devices'"),
        ("devices: 2", r"exp.yaml:2: devices: .* under `cluster`"),
        ("cluster:\n  mesh: {a: 1}", r"exp.yaml:3: cluster.mesh: .* top level"),
        ("params: !!python/name:os.getcwd", r"exp.yaml:2: the tag !!python/name:os.getcwd is not"),
        ("params: {steps: 1,000}", r"exp.yaml:2: '000' has no value"),
        ("params: {sizes: [1,000]}", r"exp.yaml:2: a comma splits this number"),
        ("params: {lr:0.1}", r"exp.yaml:2: 'lr:0.1' has no value"),
        ("params: {a: \u201cb\u201d}", r"exp.yaml:2: .* curly quotes"),
        ("params: {a: ${env:A}}", r"exp.yaml:2: inside braces or brackets, quote"),
        ("params: {a: [1, 2}", r"exp.yaml:2: invalid YAML"),
        ("params: &a {b: *a}", r"exp.yaml:2: \*a needs a finished &a"),
        ("params: {a: \x07}", r"exp.yaml:2: .*characters are not allowed"),
        ("---\nname: b", r"exp.yaml:3: a second YAML document"),
        ("cluster: {platform: gpus}", r"cluster.platform: 'gpus' is not allowed. .*'gpu'"),
        ("cluster: {devices: yes}", r"cluster.devices: expected a number, not true"),
        ("cluster:\n  devices: 1,000", r"exp.yaml:3: cluster.devices: .* Write numbers as 1000"),
        ("time_limit: 1:30", r"exp.yaml:2: time_limit: '1:30' is no duration"),
        ("mesh: {data: 0}", r"exp.yaml:2: mesh.data: an axis has size 1 or more"),
        ("profile: {start: 5}", r"exp.yaml:2: profile.stop: this key is required"),
        pytest.param("#" * 2**20, r"at most 1 MiB", id="size"),
        pytest.param("params: " + "[" * 10**5, r"exp.yaml:2: .* more than 32 levels", id="nesting"),
        pytest.param(BOMB, r"more than 20,000 values, with aliases expanded", id="aliases"),
        pytest.param(REFERENCE_BOMB, r"references expand past", id="references"),
        pytest.param(
            "sweep:\n" + "".join(f"  params.p{i}: [1, 2, 3, 4]\n" for i in range(20)),
            r"exp.yaml:2: sweep: this makes 1,099,511,627,776 cases, and the limit is 1,000",
            id="cases",
        ),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"# only a comment\n---\n", "the file is empty"),
        (b"- a\n- b\n", "`key: value` lines"),
        (b"```yaml\nname: a\n```", "bad.yaml:1: a Markdown fence"),
        ("name:\u00a0a\nentry: b".encode(), "bad.yaml:1: a non-breaking space"),
        (b"name: a\n", "entry: this key is required"),
        (b"\x1f\x8b\x08\x00\x00\xff", "not a text file"),
        (
            "a: 1\nname: \u043f\u0440\u0438\u0432\u0435\u0442".encode("cp1251"),
            "bad.yaml:2: byte 0xef",
        ),
    ],
)
def test_a_file_that_is_no_config_exits_2_without_a_traceback(cli, write, content, message):
    outcome = cli("run", write("bad.yaml", content))
    assert outcome.exit_code == 2
    assert message in outcome.stderr
    assert len(outcome.stderr.splitlines()) == 1
