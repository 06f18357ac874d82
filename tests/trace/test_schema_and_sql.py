"""The schema of event args, and SQL over its columns."""

import re
from pathlib import Path

import pytest

from kernelkiln import trace
from kernelkiln.trace import TraceError
from kernelkiln.trace._schema import load_fields

from .samples import SHARED, kernel, launched, load, needs_shared, op, step

OURS = Path(trace.__file__).parent / "schemas" / "event_args_1.0.0.yaml"
HTA_FILE = """
version: 1.0.0
AVAILABLE_ARGS:
  cuda::stream: {name: stream, raw_name: stream, value_type: Int, default_value: -1}
  info::name: {name: name, raw_name: name, value_type: Int, default_value: -1}
  my::tokens:
    name: tokens
    raw_name: Token count
    value_type: Int
    default_value: -1
"""
EVENTS = [
    step(4, 1, 50),
    op("aten::mm", 2, 10, **{"Input Dims": [[2, 3], [3, 4]], "Token count": 12}),
    *launched("gemm", 5, 20, 7.5, grid=[8, 1, 1], **{"blocks per SM": 0.5, "graph id": 3}),
]


@needs_shared
def test_our_schema_covers_every_key_and_group_of_htas():
    note = (SHARED.parent / "notes" / "event-args.md").read_text()
    listed = set(re.findall(r"^\| `[\w:]+` \| `(\w+)` \| `(.+?)` \|", note, re.MULTILINE))
    assert len(listed) == 41
    assert listed <= {(f.name, f.raw_name) for f in load_fields(OURS, [])}
    sizes = {"minimum": 2, "input shape": 3, "bandwidth": 2, "sync": 2, "info": 3}
    sizes |= {"communication": 8, "default": 10}
    assert {group: len(load_fields(None, [group])) for group in sizes} == sizes


def test_columns_are_typed_linked_and_null_where_missing(tmp_path):
    query = """SELECT name, operator, step, duration_ns, blocks_per_sm, graph_id, bytes,
               grid::INTEGER[] AS grid FROM events WHERE kind = 'kernel'"""
    (row,) = load(tmp_path, EVENTS).sql(query)["rows"]
    assert list(row.values()) == ["gemm", "aten::mm", 4, 7500, 0.5, 3, None, [8, 1, 1]]


def test_each_node_knows_the_kernels_under_it(tmp_path):
    query = "SELECT depth, height, kernels, kernel_ns FROM events WHERE name = 'aten::mm'"
    assert list(load(tmp_path, EVENTS).sql(query)["rows"][0].values()) == [1, 2, 1, 7500]


def test_a_file_in_htas_format_works_and_a_change_to_it_is_seen(tmp_path):
    schema = tmp_path / "schema.yaml"
    schema.write_text(HTA_FILE)
    table = load(tmp_path, EVENTS, schema=schema).events()
    assert table["tokens"].to_pylist() == [None, 12, None, None]
    assert "grid" not in table.column_names
    schema.write_text(HTA_FILE.replace("name: tokens", "name: words"))
    changed = trace.load(tmp_path / "trace.json", schema=schema)
    assert changed.events()["words"].to_pylist() == [None, 12, None, None]
    assert changed.launches()["launches"][0]["launches"] == 1, "analyses need no schema"
    grouped = trace.load(tmp_path / "trace.json", schema=schema, groups=["minimum"]).events()
    assert grouped.column_names[-2:] == ["stream", "args"]


def test_a_value_of_the_wrong_type_is_null_and_reported_every_time(tmp_path):
    load(tmp_path, [kernel("k", 1, 1, bytes="many")])
    for _ in range(2):
        result = trace.load(tmp_path / "trace.json").sql("SELECT bytes FROM events")
        assert result["rows"][0]["bytes"] is None
        assert "1 value(s) of bytes" in result.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HTA_FILE.replace("1.0.0", "2.1.0"), "unknown schema version 2.1.0. Known versions: 1.0.0"),
        (HTA_FILE.replace("version: 1.0.0", ""), "needs a `version`"),
        (HTA_FILE.replace("type: Int\n", "type: Long\n"), "AVAILABLE_ARGS.my::tokens: .*'Long'"),
        (HTA_FILE.replace("name: tokens", "name: stream"), "two entries are named 'stream'"),
        (HTA_FILE + "GROUPS: {mine: [my::token]}", "Did you mean 'my::tokens'"),
        ("a: [", "not valid YAML"),
        ("- 1", "AVAILABLE_ARGS"),
    ],
)
def test_a_bad_schema_is_refused(tmp_path, text, message):
    (tmp_path / "schema.yaml").write_text(text)
    with pytest.raises(TraceError, match=f"schema.yaml: .*{message}"):
        load(tmp_path, EVENTS, schema=tmp_path / "schema.yaml")


def test_a_bad_query_or_group_is_refused(tmp_path):
    with pytest.raises(TraceError, match="nmae"):
        load(tmp_path, EVENTS).sql("SELECT nmae FROM events")
    with pytest.raises(TraceError, match="Did you mean 'bandwidth'"):
        load(tmp_path, EVENTS, groups=["bandwith"])


def test_tables_convert_to_pandas(tmp_path):
    pytest.importorskip("pandas")
    frame = load(tmp_path, EVENTS).kernels()["kernels"].to_pandas()
    assert frame.set_index("name").loc["gemm", "total_us"] == 7.5
