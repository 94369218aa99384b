"""Fields are never confused by name, and a schema that would mislead a kernel is refused."""

import dataclasses
from datetime import datetime

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from helpers import QUICK

import fmstream
from fmstream.features.encoder import encode
from fmstream.features.schema import Field, Schema, Target
from fmstream.features.single import RowEncoder
from fmstream.kernels.hashing import MOST_EDGES
from fmstream.sources.batch import Batch
from fmstream.state import migration

TARGET = Target("click", "logistic")
A, B = Field("a", "id", ("a",)), Field("b", "id", ("b",))
TAGS = Field("tags", "tags", ("tags",), False, separator=",")
VALUE = Field("x", "value", ("x",), False)
CROSS = Field("a:b", "cross", ("a", "b"))


def batch_of(rows, **columns):
    return Batch({key: pa.array(cells) for key, cells in columns.items()}, rows, str)


def reopened(*fields):
    """As release 0.1.0 stored them."""
    stored = [dataclasses.asdict(field) | {"dense": field.single_valued} for field in fields]
    schema = {"fields": stored, "target": {"label": "click"}}
    spec = {"schema": schema, "loss": "logistic", "model": "fm", "sizes": [8] * len(fields)}
    return msgspec.convert(migration.spec_of(spec)["schema"], Schema)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("at (hour)", {}),
        ("at (hour)", {"cross": "at:b"}),
        ("at (hour)", {"tags": "at (hour)", "cross": "at:b"}),
        ("x (binned)", {"categorical": "x", "binned": "x"}),
        ("x (tags)", {"categorical": "x", "tags": ["x", "x (tags)"]}),
        ("a:b", {"cross": "a:b"}),
    ],
)
def test_a_column_named_like_another_field_stays_apart(name, settings):
    random = np.random.default_rng(0)
    clicks = random.integers(2, size=2000)
    table = pa.table({
        "at": pa.array(1_700_000_000 + 3600 * random.integers(99, size=2000), pa.timestamp("s")),
        "x": random.integers(20, size=2000),
        "a": random.integers(3, size=2000),
        "b": random.integers(3, size=2000),
        name: np.array(["no", "yes"])[clicks],
        "click": clicks,
    })  # fmt: skip
    model = fmstream.train(table, **QUICK | settings)
    rows = table[:50].to_pylist()
    predictions = model.predict(rows)
    np.testing.assert_allclose([model.predict_one(row) for row in rows], predictions, atol=1e-6)
    np.testing.assert_array_equal(predictions > 0.5, clicks[:50])
    columns = [entry["column"] for entry in model.explain(table)["columns"]]
    assert columns[0] == name
    assert len(columns) == 5 + ("cross" in settings)


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ([A, Field("a", "id", ("b",))], "Two fields are named 'a'"),
        ([TAGS, A], "do not come first"),
        ([Field("a", "verse", ("a",))], "unknown kind"),
        ([Field("a", "id", ())], "cannot read 0 columns"),
        ([Field("a", "id", ("a", "b"))], "cannot read 2 columns"),
        ([Field("a", "id", ("a",), False)], "disagrees with its kind"),
        ([Field("a", "tags", ("a",))], "disagrees with its kind"),
        ([Field("a", "bins", ("a",), edges=tuple(range(MOST_EDGES + 1)))], "more than 63 edges"),
        ([Field("a", "bins", ("a",), edges=(2, 1))], "rising order"),
        ([Field("a", "bins", ("a",), edges=(np.nan,))], "rising order"),
        ([dataclasses.replace(VALUE, scale=0)], "positive scale"),
        ([A, CROSS], "crosses 'b'"),
        ([A, B, CROSS, Field("c", "cross", ("a", "a:b"))], "crosses 'a:b'"),
        ([A, Field("c", "cross", ("a",))], "fewer than two"),
        ([A, Field("c", "cross", ("a", "tags")), TAGS], "disagrees with its parts"),
        ([TAGS, VALUE, Field("c", "cross", ("tags", "x"), False)], "more than one multi-valued"),
    ],
)
def test_an_unsound_schema_is_refused(fields, fault):
    with pytest.raises(ValueError, match=fault):
        Schema(tuple(fields), TARGET)


def test_stored_fields_of_one_name_are_told_apart():
    hour, column = Field("at (hour)", "hour", ("at",)), Field("at (hour)", "id", ("at (hour)",))
    schema = reopened(A, Field("a:b", "id", ("a:b",)), CROSS, hour, column, B)
    names = [field.name for field in schema.fields]
    assert names == ["a", "a:b", "a:b (2)", "at (hour) (2)", "at (hour)", "b"]
    row = {"a": 1, "b": 2, "a:b": 3, "at": datetime(2026, 1, 1, 5), "at (hour)": 4}
    hashed = encode(schema, batch_of(1, **{k: [v] for k, v in row.items()}), False).hashed
    assert hashed.codes[:, 0].tolist() == RowEncoder(schema).encode(row)
    with pytest.raises(ValueError, match="not clear which fields"):
        reopened(A, hour, column, Field("a:at (hour)", "cross", ("a", "at (hour)")))


@pytest.mark.parametrize(
    "field", [A, Field("a", "bins", ("a",)), Field("a", "tags", ("a",), False)]
)
@pytest.mark.parametrize("cells", [2, 4])
def test_a_column_of_another_length_never_reaches_a_kernel(field, cells):
    batch = batch_of(3, a=range(3))
    batch.columns["a"] = pa.array(range(cells))
    with pytest.raises(ValueError, match=f"{cells} items where 3"):
        encode(Schema((field,), TARGET), batch, False)


def test_the_facts_of_a_kind_are_true_of_its_codes():
    fields = (
        Field("bins", "bins", ("x",), edges=(1.5, 7.5)),
        Field("hour", "hour", ("at",)),
        Field("weekday", "weekday", ("at",)),
        Field("id", "id", ("x",)),
        VALUE,
    )
    times = pa.array([None, *range(0, 3600 * 200, 3600)], pa.timestamp("s"))
    batch = batch_of(201, x=[None, *range(200)], at=times)
    hashed = encode(Schema(fields, TARGET), batch, False).hashed
    codes = hashed.codes.T
    assert [field.missing_code for field in fields] == [*codes[0], None]
    distinct = [len(set(column)) for column in codes.T[:3]]
    values = len(set(hashed.codes_of(4)))
    assert [field.most_codes for field in fields] == [*distinct, None, values]
