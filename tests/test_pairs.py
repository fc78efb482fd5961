"""Pairs: what each control keeps, alignment, held-out guarantees and bad requests."""

import re
import runpy
from collections import Counter

import pytest

from scit.basics import InputError
from scit.pairs import Pair, Source, complete, draw_pairs, make_pairs, outside_support
from scit.pairs.sources import oracle_inputs
from scit.pairs.support import resolve_tasks, unseen_problems
from scit.pairs.tasks import TASKS, get_task
from scit.templates import Task


class Digits:
    """One token per digit and per six letters, so that numbers and words both vary in width."""

    pattern = re.compile(r"[A-Za-z]{1,6}|\S")

    def __init__(self, *trained_on):
        self.trained_on = [get_task(spec).describe() for spec in trained_on]

    def tokens(self, text):
        return [len(token) for token in self.pattern.findall(text)]

    def token_span(self, text, span):
        return range(len(self.tokens(text[: span[0]])), len(self.tokens(text[: span[1]])))


def read(source):
    """A, B and C from the text alone, with P and the answer."""
    A, B, C = map(int, re.findall(r"\d+", source.text))
    return {"A": A, "B": B, "C": C, "P": A - C, "answer": A - C + B}


@pytest.mark.parametrize("spec", ["balls", "coins[support=wide]", "books[support=ultra]"])
@pytest.mark.parametrize("model", [None, Digits()], ids=["no model", "digits"])
def test_each_source_keeps_what_it_should(spec, model):
    task, changed = get_task(spec), set()
    for pair in make_pairs(spec, n=64, model=model):
        v = {name: read(pair.get(name)) for name in pair.names}

        def kept(name, v=v):
            return "".join(x for x in "ABCP" if v[name][x] == v["oracle"][x])

        answers = {label: int(answer) for label, answer in pair.candidates.items()}
        assert list(answers) == ["counterfactual", "recipient", "donor", "random"]
        assert answers["counterfactual"] == v["donor"]["P"] + v["recipient"]["B"]
        assert all(answers[name] == v[name]["answer"] for name in ("recipient", "donor", "random"))
        assert kept("recipient") == "BC" and kept("same_intermediate") == "ACP"
        assert (pair.changed, pair.unchanged) == (("A",), ("B", "C"))
        assert kept("donor") in ("P", "ACP")
        assert kept("same_partial") == "BP"
        assert not {"P", "B"} & set(kept("same_answer"))
        assert v["same_answer"]["answer"] == answers["counterfactual"]
        changed.add(kept("partial_inputs"))
        assert v["cross_template"] == v["oracle"]
        assert v["cross_template_partial"] == v["partial_inputs"]
        assert task.name not in pair.get("cross_template").text
        taken = [answers[label] for label in ("counterfactual", "recipient", "donor")]
        for name in ("random", "corruption", "partial_inputs", "same_intermediate"):
            assert v[name]["answer"] not in taken
        assert task.held_out(v["recipient"]) and task.held_out(v["oracle"])
    assert changed == {"BC", "ACP", "AB"}


def test_corruption_is_its_own_draw():
    pairs = make_pairs("balls", n=64)
    assert sum(pair.get("random") == pair.get("corruption") for pair in pairs) <= 1


@pytest.mark.parametrize("name", TASKS)
def test_every_task_gives_aligned_distinct_pairs_with_the_same_sources(name):
    model, task = Digits(), get_task(name)
    pairs = make_pairs(name, n=32, model=model)
    assert len({(pair.recipient, pair.source) for pair in pairs}) == 32
    assert len({pair.names for pair in pairs}) == 1
    assert {"random", "corruption", "same_answer"} <= set(pairs[0].names)
    # With two options, about half of the oracles have no donor of the other answer and equal width.
    assert "donor" in pairs[0].names or task.options
    for pair in pairs:
        layouts = [
            (
                len(model.tokens(s.text)),
                {k: model.token_span(s.text, v) for k, v in s.fields.items()},
            )
            for s in (pair.get(source) for source in pair.names if not source.startswith("cross"))
        ]
        for _, spans in layouts:
            spans.update({alias: len(spans[alias]) for alias in task.aliases})
        assert all(layout == layouts[0] for layout in layouts)
        recipient, oracle = pair.recipient_values, pair.source_values
        donor = pair.sources.get("donor", pair.get("oracle")).values
        assert task.held_out(recipient) and task.held_out(oracle)
        for variable in task.variables:
            assert oracle[variable] == (donor if variable in task.carried else recipient)[variable]


def test_cross_template_source_is_aligned_when_a_wording_allows_it():
    task = Task(
        name="sums",
        variables={"a": range(10, 50), "b": range(10, 50)},
        program=lambda a, b: {"answer": a + b},
        template={"plus": "{a} plus {b}", "long": "{a} added to {b}", "and": "{a} and {b}"},
    )
    assert all(
        " and " in p.get("cross_template").text for p in make_pairs(task, 16, model=Digits())
    )
    assert (
        "cross_template" in make_pairs(task.with_options(rendering="long"), 1, 0, Digits())[0].names
    )


def test_a_source_that_one_pooled_task_lacks_is_absent_from_all():
    assert "same_partial" not in make_pairs("balls[C=3..3]", n=4)[0].names
    for pair in make_pairs("balls+graph_path", n=4):
        assert not {"cross_template", "same_partial"} & set(pair.names)


@pytest.mark.parametrize("spec", ["balls", "balls+books+coins", "relation_chain"])
def test_a_small_request_is_the_start_of_a_large_one(spec):
    pairs = make_pairs(spec, n=100, seed=3)
    assert make_pairs(spec, n=16, seed=3) == pairs[:16] != make_pairs(spec, n=16, seed=4)


def test_pooling_is_even():
    counts = Counter(pair.task for pair in make_pairs(["balls", "books + coins[B=2..9]"], n=10))
    assert counts == {"balls": 4, "books": 3, "coins[B=2..9]": 3}


@pytest.mark.parametrize("wording", ["balls", "books"])
def test_excluded_pairs_do_not_recur_in_any_wording(wording):
    def keys(pairs):
        return {str([read(pair.get("recipient")), read(pair.get("oracle"))]) for pair in pairs}

    first, spec = (
        make_pairs("balls[P=2..9,B=2..9,C=1..4]", n=24),
        f"{wording}[P=2..9,B=2..9,C=1..4]",
    )
    assert keys(first) & keys(make_pairs(spec, n=24))
    assert not keys(first) & keys(make_pairs(spec, n=24, exclude=first))


def test_more_candidates_change_no_prompt():
    for small, large in zip(
        make_pairs("balls", 8), make_pairs("balls", 8, candidates=13), strict=True
    ):
        assert small.sources == large.sources and len(set(large.candidates.values())) == 13
        assert small.candidates.items() <= large.candidates.items()
        assert str(int(small.candidates["counterfactual"]) + 1) in large.candidates.values()
    rooms = {
        frozenset(p.candidates.values()) for p in make_pairs("relation_chain", 8, 0, None, "all")
    }
    assert [len(answers) for answers in rooms] == [12]


def test_a_bare_name_takes_the_training_ranges_and_holdout():
    model = Digits("balls[P=2..12,B=2..12,holdout=0.3]")
    assert [task.spec for task in resolve_tasks("balls", model)] == [model.trained_on[0]["spec"]]
    assert resolve_tasks("balls[P=2..5]", model)[0].spec == "balls[holdout=0.3,P=2..5,B=2..12]"
    assert resolve_tasks("balls[support=wide]", model)[0].describe()["ranges"]["P"] == [100, 500]
    for pair in make_pairs("balls", n=16, model=model):
        assert all(read(pair.get(name))["P"] <= 12 for name in pair.names)
        assert "cross_template" not in pair.names  # The model knows one wording only.


def test_no_option_lets_a_trained_problem_into_the_pairs():
    trained = get_task("books[holdout=0.1]")
    for pair in make_pairs("balls[holdout=0.9]", n=32, model=Digits(trained)):
        assert trained.held_out(pair.recipient_values) and trained.held_out(pair.source_values)
    with pytest.raises(InputError, match="at most 0"):
        make_pairs("balls[holdout=0.2]", model=Digits("balls[holdout=0]"))


def test_pairs_under_a_structured_holdout_use_only_the_unseen_sequence():
    for pair in make_pairs("fixed_rule", n=32, model=Digits("fixed_rule[holdout=bigram_up_down]")):
        assert "up, then down" in pair.recipient and "up, then down" in pair.source


@pytest.mark.parametrize(
    "spec, sentence",
    [
        ("balls", None),
        ("balls+books[P=3..9]", None),
        ("balls+coins", "not trained on the coins wording"),
        ("three_hop", "trained on balls, books, not on three_hop"),
        ("balls[support=wide]", "P runs over 100..500 here, but over 2..21"),
        ("balls[prefix=true]", "only without the prefix"),
    ],
)
def test_outside_support(spec, sentence):
    found = outside_support(spec, Digits("balls", "books"))
    assert found is None if sentence is None else sentence in found
    assert outside_support(spec, Digits()) is None


def test_a_word_outside_the_vocabulary_is_reported():
    class Tiny(Digits):
        def tokens(self, text):
            raise InputError("The word 'coins' is not in the vocabulary.")

    with pytest.raises(InputError, match="'coins'"):
        make_pairs("coins", model=Tiny("balls"))


@pytest.mark.parametrize(
    "request_, message",
    [
        ({"n": 0}, "n must be"),
        ({"n": -3}, "n must be"),
        ({"n": 2.5}, "n must be"),
        ({"n": 10**9}, "from 1 to 100,000"),
        ({"n": 50_000}, "has at most"),
        ({"task": "balls[P=2..4,B=2..4,C=1..2]"}, "has at most"),
        ({"task": "balls[holdout=0]"}, "at most 0"),
        ({"task": "balls[support=wide,holdout=0]"}, "no problems in the split 'held_out'"),
        ({"task": "balls[support=ultra,P=5..5]", "n": 1}, "only 0 usable"),
        ({"task": []}, "at least one task"),
        ({"task": "balls+boks"}, "Unknown task 'boks'"),
        ({"candidates": 3}, "candidates must be"),
        ({"candidates": "many"}, "candidates must be"),
        ({"task": "finite_state", "candidates": 12}, "only 5 distinct answers"),
        ({"task": "balls[support=wide]", "candidates": "all"}, "at most 200"),
    ],
)
def test_bad_request(request_, message):
    with pytest.raises(InputError, match=message):
        make_pairs(**{"task": "balls"} | request_)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"candidates": {"counterfactual": "1,234", "recipient": 1234.0}}, "Duplicate candidates"),
        ({"candidates": {"recipient": "1", "donor": "2"}}, "include 'counterfactual'"),
        ({"candidates": ["counterfactual", "recipient"]}, "must map labels"),
        ({"candidates": {"counterfactual": " ", "recipient": "1"}}, "counterfactual answer must"),
        ({"candidates": {"counterfactual": 2, "recipient": float("nan")}}, "recipient answer must"),
        ({"recipient": " "}, "not empty"),
        ({"source": None}, "must be text"),
        ({"sources": {"donor": "just text"}}, "must be a Source"),
        ({"sources": {"oracle": Source("x", "1")}}, "other than recipient or oracle"),
        ({"recipient_fields": {"facts": (0, 99)}}, "outside its prompt"),
    ],
)
def test_bad_pair(change, message):
    good = {"recipient": "a", "source": "b", "candidates": {"counterfactual": 2, "recipient": 1}}
    with pytest.raises(InputError, match=message):
        Pair(**good | change)


def test_pair_names_its_sources_and_escapes_its_text():
    pair = Pair("<b>1</b>", "2", {"counterfactual": 2.0, "recipient": 1, "<i>": "<u>"})
    assert pair.get("oracle") == Source("2", "2")
    assert not re.search("<[biu]>", pair._repr_html_())
    with pytest.raises(InputError, match="It has: recipient, oracle"):
        pair.get("donor")


def own_pairs(*starts):
    return [Pair(f"{a} + 0", f"{a} + 1", {"recipient": a, "counterfactual": a + 1}) for a in starts]


@pytest.mark.parametrize("seed", range(5))
def test_complete_borrows_from_other_rows_of_equal_length(seed):
    before = own_pairs(1, 2, 5, 10, 11, 20, 100, 200)
    after = complete(before, seed, Digits())
    for old, pair in zip(before, after, strict=True):
        assert len(pair.candidates) == 4 and old.candidates.items() <= pair.candidates.items()
        assert pair.candidates["random"] == pair.get("random").answer
        for source in (pair.get("random"), pair.get("corruption")):
            assert source.answer not in old.candidates.values()
            assert source.answer == str(sum(map(int, source.text.split("+"))))
            assert len(source.text) == len(pair.recipient)
    assert complete(after, seed + 1) == after


def test_complete_falls_back_to_another_length():
    assert all("corruption" in pair.names for pair in complete(own_pairs(1, 10), model=Digits()))


def test_complete_leaves_out_a_source_that_one_row_cannot_have():
    first = Pair("a", "b", {"recipient": 1, "counterfactual": 2, "donor": 3, "other": 4})
    second = Pair("c", "d", {"recipient": 1, "counterfactual": 3})
    for pair in complete([first, second]):
        assert pair.names == ("recipient", "oracle") and len(pair.candidates) == 4


def test_complete_needs_pairs():
    with pytest.raises(InputError, match="no pairs"):
        complete([])


def test_complete_drops_repeats_and_refuses_contradictions():
    pairs = own_pairs(1, 3, 5)
    assert complete(pairs * 30) == complete(pairs)
    other = Pair(pairs[0].recipient, pairs[0].source, {"recipient": 1, "counterfactual": 9})
    with pytest.raises(InputError, match="'2' and '9'"):
        complete([*pairs, other])


@pytest.mark.parametrize("padding", [{}, {"a": "maybe", "b": "7"}])
def test_a_true_or_false_file_is_never_padded(padding):
    labels = {"recipient": "True", "counterfactual": "False", **padding}
    given = [Pair(f"{a} < 99?", f"{a} < 0?", labels) for a in range(16)]
    for pair in complete(given):
        assert pair.options == ("True", "False") == tuple(pair.candidates.values())
        assert [pair.get(name).answer for name in ("random", "corruption")] == ["True", "False"]
        assert len({pair.get(name).text for name in pair.names}) == 4


@pytest.mark.parametrize("options", [2, 3])
def test_a_task_with_few_answers_is_scored_on_those_alone(options):
    task = Task(
        name="remainder",
        variables={"a": range(10, 50), "b": range(10, 50)},
        program=lambda a, b: {"answer": "xyz"[(a + b) % options]},
        template="{a} and {b}",
    )
    for pair in make_pairs(task, 16, candidates=12):
        assert sorted(pair.options) == sorted(pair.candidates.values()) == list("xyz"[:options])
        assert pair.get("corruption").answer != pair.candidates["recipient"]
        for name in ("random", "donor", "partial_inputs"):
            assert pair.get(name).answer != pair.candidates["counterfactual"]


def test_a_recipient_recurs_only_when_the_task_has_no_more():
    pairs = make_pairs("balls+books+coins", 256)
    assert len({str(pair.recipient_values) for pair in pairs}) == 256
    small = [p.recipient for p in draw_pairs("balls[P=2..9,B=2..9,C=1..4]", 5000, at_most=True)]
    count = len(set(small))
    assert len(set(small[:count])) >= count - 1 and count < len(small) < 5000


@pytest.mark.parametrize(
    "question, answer, options",
    [
        ("Is Al a {} or {}?", "Al is a {}.", 2),
        ("Which, then: {} or {}?", "{}", 2),
        ("Red, {} or {}?", "{}", 0),
    ],
)
def test_a_question_that_names_its_two_options_is_never_padded(question, answer, options):
    pairs = []
    for a, b in ("wug", "dax"), ("fep", "zup"), ("tov", "lub"):
        labels = {"recipient": answer.format(a), "counterfactual": answer.format(b)}
        pairs.append(Pair(*(f"{x}. {question.format(a, b)}" for x in (a, b)), labels))
    assert {(len(p.options), len(p.candidates)) for p in complete(pairs)} == {
        (options, options or 4)
    }


def test_an_own_task_gives_the_same_pairs_as_an_object_and_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (
        "import dataclasses, scit\nmine = dataclasses.replace(scit.get_task('coins'), name='x')"
    )
    (tmp_path / "own_coins.py").write_text(source)
    by_name, as_object = "own_coins:mine", runpy.run_path("own_coins.py")["mine"]
    first, second = (
        [(p.recipient, p.source) for p in make_pairs(t, 8)] for t in (by_name, as_object)
    )
    assert first == second


@pytest.mark.parametrize("spec", ["balls+books+coins", "chain", "entity_lookup"])
def test_recipients_are_the_shared_order_of_problems(spec):
    order = [problem.prompt for problem in unseen_problems(spec, 70, seed=2)]
    recipients = [pair.recipient for pair in make_pairs(spec, 64, seed=2)]
    assert recipients == [prompt for prompt in order if prompt in recipients]


def test_a_pair_depends_on_its_recipient_and_not_on_those_before_it():
    pairs = make_pairs("relation_chain", 24, model=Digits())
    assert make_pairs("relation_chain", 8, model=Digits(), exclude=pairs[:16]) == pairs[16:]


@pytest.mark.parametrize(
    "spec, changed, unchanged",
    [
        ("balls+coins", "A", "B C"),
        ("three_hop", "A", "B C D"),
        ("conditional", "A", "B T C"),
        ("compare", "A", "B C"),
        ("chain[depth=3,rendering=words]", "start op1 op2", "op3"),
        ("hops", "start", "ring"),
    ],
)
def test_pairs_say_which_inputs_their_oracles_change(spec, changed, unchanged):
    pairs = make_pairs(spec, 16)
    found = oracle_inputs(pairs)
    assert (list(found.changed), found.unchanged) == (changed.split(), unchanged.split())
    assert ("same_partial" in pairs[0].names) == (spec != "hops")


def test_typed_pairs_say_which_numbers_differ():
    assert str(oracle_inputs(own_pairs(1, 1200))) == (
        "The oracle changes the second number and leaves the first number and the wording alone."
    )
