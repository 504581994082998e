import dataclasses

import numpy as np
import pytest
import torch

from stagewire import Merger, UnsupportedValue


def merged(*chunks):
    merger = Merger()
    for chunk in chunks:
        merger.add(chunk)
    return merger.take()


def span(start, end):
    return {"x": np.arange(start, end), "x_start": start, "x_end": end}


def test_tensors_join_lists_extend_and_numbers_replace_at_any_depth():
    def chunk(n):
        return {"h": torch.full((n, 2), n), "ids": [n], "n": n, "deep": {"er": {"a": np.arange(n)}}}

    result = merged(
        chunk(1), chunk(2) | {"scalar": torch.tensor(1)}, {"h": None, "scalar": torch.tensor(2)}
    )
    assert result["h"].tolist() == [[1, 1], [2, 2], [2, 2]]
    assert (result["ids"], result["n"], result["scalar"].item()) == ([1, 2], 2, 2)
    assert result["deep"]["er"]["a"].tolist() == [0, 0, 1]
    assert (merged([1], [2]), merged()) == ([1, 2], None)


@pytest.mark.parametrize(
    ("chunks", "whole"),
    [
        (["Hel", "lo, ", "", "world"], "Hello, world"),
        ([None, "a", None, "a"], "aa"),
        ([b"a", bytearray(b"b"), memoryview(b"c")], b"abc"),
        ([7, 7, 9], [7, 7, 9]),
        ([7], [7]),
        ([None, 0.5, True, (1, "a"), None], [None, 0.5, True, (1, "a"), None]),
        ([np.int64(1), torch.tensor(2)], [1, 2]),
        ([{"role": "user", "n": 1}, {"role": "user", "n": 2}], {"role": "user", "n": 2}),
        ([{"end": None}, {"end": "stop"}, {"end": None}], {"end": "stop"}),
        ([{"done": False}, {"done": np.True_}], {"done": True}),
        ([{"size": (1, 2)}, {"size": (1, 2)}], {"size": (1, 2)}),
        ([{"meta": {"state": "a"}}, {"meta": {"state": "b"}}], {"meta": {"state": "b"}}),
    ],
)
def test_no_chunk_is_lost(chunks, whole):
    assert merged(*chunks) == whole


@pytest.mark.parametrize(
    ("first", "second"),
    [("a", "b"), (b"a", b"b"), ((1,), (2,)), ("a", 1), (1, "a"), (np.str_("a"), np.str_("b"))],
)
def test_a_field_that_may_be_a_piece_or_a_status_is_refused_with_advice_that_works(first, second):
    chunks = [{"out": {"text": each}} for each in (first, second)]
    with pytest.raises(UnsupportedValue) as caught:
        merged(*chunks)
    assert "{'text': [piece]}" in str(caught.value)
    assert "'meta': {'override_keys': [['out', 'text']]}" in str(caught.value)
    marked = merged(chunks[0], chunks[1] | {"meta": {"override_keys": [["out", "text"]]}})
    assert marked["out"] == {"text": second}


@pytest.mark.parametrize(
    "chunks",
    [["a", b"b"], ["a", 1], [1, [2]], ["a", {"n": 1}], [{"x": "a"}, {"x": ["b"]}]],
    ids=str,
)
def test_chunks_of_different_kinds_are_refused(chunks):
    with pytest.raises(UnsupportedValue, match="read the chunks one by one"):
        merged(*chunks)


def test_meta_and_override_keys_replace_also_in_later_chunks():
    first = {
        "meta": {"override_keys": ["codes", ("a", "b")], "sizes": [1], "kept": 1},
        "codes": [1],
        "a": {"b": [1], "c": [1]},
    }
    result = merged(first, {"meta": {"sizes": [2]}, "codes": [2], "a": {"b": [2], "c": [2]}})
    assert (result["codes"], result["a"]) == ([2], {"b": [2], "c": [1, 2]})
    assert (result["meta"]["sizes"], result["meta"]["kept"]) == ([2], 1)


def test_spans_trim_overlap_and_hand_each_row_over_once():
    merger, handed = Merger(), []
    for chunks in [[span(2, 5), span(3, 7)], [span(4, 6)], [span(6, 9), span(9, 10)]]:
        for chunk in chunks:
            merger.add(chunk)
        taken = merger.take()
        handed.append((taken["x"].tolist(), taken["x_start"], taken["x_end"]))
    assert handed == [([2, 3, 4, 5, 6], 2, 7), ([], 7, 7), ([7, 8, 9], 7, 10)]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (span(4, 6), r"chunk\['x'\] has a gap: rows 3 to 4"),
        (span(3, 5) | {"x_end": 9}, "has 2 rows, and spans 3 to 9"),
        ({"x": np.zeros((1, 2), int)}, r"rows of shape \(2,\) follows"),
        ({"x": np.zeros(1, np.float32)}, "float32 rows"),
        ({"x": 1}, "a plain value follows"),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused_whole(bad, words):
    merger = Merger()
    merger.add({"ids": [1]} | span(0, 3))
    with pytest.raises(UnsupportedValue, match=words):
        merger.add({"ids": [2]} | bad)
    merger.add(span(3, 4))
    taken = merger.take()
    assert (taken["ids"], taken["x"].tolist()) == ([1], [0, 1, 2, 3])


def test_each_row_is_copied_once(monkeypatch):
    joins = []
    monkeypatch.setattr(
        np,
        "concatenate",
        lambda parts, join=np.concatenate: joins.append(len(parts)) or join(parts),
    )
    assert (len(merged(*[np.zeros(1)] * 1000)), joins) == (1000, [1000])


def test_dataclasses_merge_at_a_sender_as_the_dicts_that_a_reader_would_get():
    chunk = dataclasses.make_dataclass("Chunk", ["ids"])
    assert merged(chunk([1]), chunk([2])) == {"ids": [1, 2]}
    assert merged({"a": chunk([1])}, {"a": chunk([2])}) == {"a": {"ids": [1, 2]}}
