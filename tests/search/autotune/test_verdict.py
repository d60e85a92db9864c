"""The rule itself. A config is named by its family's letter and a number."""

import pytest

from nosa_tune.db.evidence import Observation, Place, Result
from nosa_tune.search.core.verdict import Witness, judge

VARIES = None


def observation(tags):
    """A tag that ends in ~ is of rearranged partial sums."""
    results = []
    for name, tag in (tags if isinstance(tags, dict) else {"out": tags}).items():
        place = Place(name.removeprefix("around "), is_outside=name.startswith("around "))
        results.append(
            Result(
                place, tag and tag.removesuffix("~"), is_rearranged=bool(tag and tag.endswith("~"))
            )
        )
    return Observation(tuple(results))


def verdict(unlisted=(), **evidence):
    witnesses = {name: Witness(name[0], observation(tags)) for name, tags in evidence.items()}
    rejected, unchecked = judge(witnesses, witnesses.keys() - set(unlisted))
    return sorted(rejected), unchecked


def test_a_doubt_counts_only_beside_a_config_that_is_free_of_it():
    doubted = Witness("a", Observation(doubt="on redrawn data"))
    assert judge({"a": doubted, "b": Witness("b", Observation())}, "ab").rejected == {
        "a": "on redrawn data"
    }
    assert judge({"a": doubted, "b": doubted}, "ab").rejected == {}


@pytest.mark.parametrize(
    ("evidence", "rejected", "unchecked"),
    [
        ({"a1": "x", "b1": "x", "c1": "y"}, ["c1"], []),
        ({"a1": "x", "b1": "y"}, [], ["out"]),
        ({"a1": "x", "b1": "y", "b2": "y", "b3": "y"}, [], ["out"]),
        ({"a1": "x", "b1": "y", "b2": "y", "b3": "z"}, ["b3"], ["out"]),
        ({"a1": "x", "a2": "x", "a3": "y"}, ["a3"], []),
        ({"a1": "x", "b1": "x", "c1": {}}, ["c1"], []),
        ({"a1": "x", "b1": "x", "c1": "x~"}, [], ["out"]),
        ({"a1": VARIES, "b1": VARIES, "c1": "x"}, [], ["out"]),
        ({"a1": "x", "b1": "x", "c1": VARIES}, ["c1"], []),
    ],
)
def test_one_tensor(evidence, rejected, unchecked):
    assert verdict(**evidence) == (rejected, unchecked)


def test_a_tensor_with_no_majority_does_not_excuse_a_fault_in_another():
    evidence = {name: {"sums": name, "out": "x"} for name in ("a1", "b1")} | {
        "c1": {"sums": "c", "out": "y"}
    }
    assert verdict(**evidence) == (["c1"], ["sums"])


def test_a_stray_write_is_rejected_unless_every_config_makes_it():
    stray = {"out": "x", "around out": "w"}
    assert verdict(a1=stray, b1=stray, c1="x") == (["a1", "b1"], [])
    assert verdict(a1=stray, b1=stray, c1={}) == (["c1"], [])


def test_unlisted_configs_have_no_vote():
    assert verdict(unlisted=["b1", "c1", "d1"], a1="x", b1="y", c1="y", d1="x") == (
        ["b1", "c1"],
        [],
    )
