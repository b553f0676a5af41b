"""An error carries its field and index, and its message is made from them."""

import pickle

import pytest

import berth


@pytest.mark.parametrize(
    ("name", "inputs", "options", "field", "index", "start"),
    [
        ("topics", "a", {"top_k": 0}, "top_k", None, "top_k: Input should be greater"),
        ("topics", ["a"] * 300 + [{"text": 5}], {}, "inputs", 300, "inputs[300].text: Input"),
        ("masks", ["[MASK]", "a"], {}, "inputs", 1, "inputs[1]: the text has no mask"),
        ("nli", "a", {"labels": ["a", ""]}, "labels", 1, "labels[1]: String should"),
        ("nli", "a", {"labels": ["a", "a"]}, "labels", None, "labels: a label is given twice"),
        ("topics", "a", {"inputs[0]": 1}, "inputs[0]", None, "inputs[0]: unknown field"),
    ],
)
def test_a_refusal_says_where(tiny_repo, name, inputs, options, field, index, start):
    with berth.load(name, repo=tiny_repo) as model, pytest.raises(berth.BerthError) as caught:
        model.predict(inputs, **options)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.field, error.index) == (field, index)
        assert error.args == (str(error),)
        assert str(error).startswith(start)


def test_it_is_made_like_any_exception():
    assert (berth.BerthError().args, berth.BerthError("a", 1).args) == ((), ("a", 1))


def test_a_programs_own_subclass_keeps_its_attributes():
    class RowError(berth.BerthError):
        def __init__(self, row):
            self.field = "mine"
            super().__init__("bad")
            self.row = row

        def __str__(self):
            return f"row {self.row}"

    assert (str(error := RowError(3)), error.field, error.args) == ("row 3", "mine", ("bad",))
