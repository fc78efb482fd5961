"""Tasks: labels against solvers that read only the prompt, splits, options and bad definitions."""

import hashlib
import json
import random
import re
import sys
from types import SimpleNamespace

import pytest

from scit.basics import InputError, NotApplicable
from scit.pairs import make_pairs
from scit.pairs.support import own_tasks, resolve_tasks, unseen_problems
from scit.pairs.tasks import TASKS, get_task
from scit.templates import Task, Template, stable_rank


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def holdings(text):
    total = sum(numbers(re.search(r"Alice has [^.]*", text)[0]))
    for verb, count in re.findall(r"(gives away|lends out|gets) (\d+)", text):
        total += int(count) if verb == "gets" else -int(count)
    return total


def conditional(text):
    red, blue, threshold, lost, gained = numbers(text)
    return red + blue + (-lost if red > threshold else gained)


def entity_lookup(text):
    table = dict(re.findall(r"(\w+) has (\d+) coins", text))
    assert len(table) == 4
    return table[re.search(r"does (\w+) have", text)[1]]


def relation_chain(text):
    person = re.findall(r"[A-Z][a-z]+", text.split(".")[-1])[1]
    key = re.search(rf"{person}(?::| has)(?: the)? (\w+)", text)[1]
    return re.search(rf"{key}(?::|(?: key)? opens)(?: the)? (\w+)", text)[1]


def graph_path(text):
    roads = dict(re.findall(r"(\w) leads to (\w)", text))
    return roads[roads[re.search(r"Start at (\w)", text)[1]]]


def finite_state(text):
    state = re.search(r"lamp is (\w+)", text)[1]
    for button in re.search(r"Press (\w), then (\w)", text).groups():
        state = re.search(rf"{button} turns[^.]*? {state} to (\w+)", text)[1]
    return state


def fixed_rule(text):
    up, down, start = numbers(text)
    moves = text.split("The moves are")[1]
    return start + up * moves.count("up") - down * moves.count("down")


def expression_tree(text):
    known = {name: int(value) for name, value in re.findall(r"(\w) = (\d+)", text)}
    for name, a, sign, b in re.findall(r"(\w+) = (\w) ([+*]) (\w)", text):
        known[name] = known[a] + known[b] if sign == "+" else known[a] * known[b]
    return sum(known[name] for name in re.search(r"is (\w+) \+ (\w+)\?", text).groups())


def list_filter_sum(text):
    *items, threshold = numbers(text)
    return sum(x for x in items if (x > threshold if "greater" in text else x < threshold))


def compare(text):
    red, blue, lost = numbers(text)
    return "yes" if red - lost > blue else "no"


def chain(text):
    value = numbers(text)[0]
    for verb, operand in re.findall(r"(plus|times|add |multiply by |[+*]= )(\d+)", text):
        value = value + int(operand) if verb[0] in "pa+" else value * int(operand)
    return value % 13


def tally(text):
    value = numbers(text)[0]
    for verb, n in re.findall(r"(add|subtract|times) (\d+)", text):
        value = value * int(n) if verb == "times" else value + int(n) * (1 if verb == "add" else -1)
        assert 0 <= value <= 20
    return value


def hops(text):
    listed = re.search(r": ([A-J ]+) from", text)
    roads = dict(zip("ABCDEFGHIJ", listed[1].split(), strict=True)) if listed else {}
    roads |= dict(re.findall(r"(\w) leads to (\w)", text))
    town = re.search(r"(?:from|Start at) (\w)", text)[1]
    for _ in range(numbers(text)[0]):
        town = roads[town]
    return town


SOLVERS = dict.fromkeys(["balls", "books", "coins", "three_hop"], holdings) | {
    solver.__name__: solver
    for solver in (
        *(conditional, entity_lookup, relation_chain, graph_path, finite_state),
        *(fixed_rule, expression_tree, list_filter_sum, compare, chain, tally, hops),
    )
}


def variants(name):
    task = get_task(name)
    yield from (task.with_options(rendering=rendering) for rendering in task.wordings)
    yield from (task.with_options(support=support) for support in task.supports)
    yield from (task.with_options(holdout=holdout) for holdout in task.holdouts)
    yield task.with_options(prefix=True)
    yield from (task.with_options(depth=depth) for depth in (1, 2, 9) if task.depths)


def test_every_task_has_a_solver():
    assert set(SOLVERS) == set(TASKS) and len(TASKS) == 16


@pytest.mark.parametrize("name", TASKS)
def test_labels_follow_from_the_text(name):
    rng = random.Random(0)
    for task in variants(name):
        for _ in range(200):
            problem = task.sample(rng)
            assert str(SOLVERS[name](problem.prompt)) == problem.answer, problem.prompt
            assert problem.steps[-1].split()[-1] == problem.answer
            assert problem.prompt.endswith("?\nAnswer:")


@pytest.mark.parametrize("name", TASKS)
def test_every_label_in_a_pair_follows_from_its_text(name):
    for pair in make_pairs(name, n=16):
        for source in map(pair.get, pair.names):
            assert str(SOLVERS[name](source.text)) == source.answer


@pytest.mark.parametrize("name", TASKS)
def test_traces_are_true_arithmetic(name):
    rng, task = random.Random(0), get_task(name)
    for _ in range(100):
        problem = task.sample(rng)
        assert len(problem.steps) >= 2
        for a, sign, b, c in re.findall(r"(\d+) ([-+*]) (\d+) = (\d+)", "|".join(problem.steps)):
            exact = {"+": int(a) + int(b), "-": int(a) - int(b), "*": int(a) * int(b)}[sign]
            assert (exact % 13 if name == "chain" else exact) == int(c)


@pytest.mark.parametrize("name", TASKS)
def test_vocabulary_covers_every_problem(name):
    def words(text):
        return re.findall(r"[A-Za-z]+|[^\w\s]", text)

    rng, task = random.Random(1), get_task(name)
    vocabulary, answers = set(words(" ".join(task.texts()))), set()
    assert task.largest_number < 100
    for _ in range(1000):
        problem = task.sample(rng)
        text = " ".join([problem.prompt, *problem.steps, problem.answer])
        assert vocabulary.issuperset(words(text))
        assert max(numbers(text), default=0) <= task.largest_number
        length = len(words(problem.prompt)) + len(numbers(problem.prompt))
        assert (12 if task.depths else 25) <= length <= 70
        answers.add(problem.answer)
    assert answers == set(task.options) if task.options else len(answers) >= 4


@pytest.mark.parametrize(
    "spec, largest",
    [
        ("balls[support=wide]", 500 + 500),
        ("conditional[A=10..900,T=10..800,C=1..200]", 800 + 200 + 21),
        ("expression_tree[support=wide]", 500 + 500 + 99 * 99),
        ("list_filter_sum[support=far]", 4 * 5000),
    ],
)
def test_largest_number_of_a_space_too_large_to_list(spec, largest):
    assert get_task(spec).largest_number == largest


@pytest.mark.parametrize("name", TASKS)
def test_fields_point_at_their_values(name):
    problem = get_task(name, prefix=True).sample(random.Random(0))
    parts = {field: problem.prompt[start:end] for field, (start, end) in problem.fields.items()}
    frame = "{prefix} Question: {facts} {query}\n{answer_prefix}"
    assert frame.format(**parts) == problem.prompt
    slots = parts.keys() & problem.values.keys()
    assert slots and all(parts[slot] == str(problem.values[slot]) for slot in slots)


@pytest.mark.parametrize("name", TASKS)
def test_a_fifth_is_held_out_in_every_variant(name):
    rng, task = random.Random(0), get_task(name)
    drawn = [task.sample(rng).variables for _ in range(1000)]
    held = [task.held_out(variables) for variables in drawn]
    assert 0.14 < sum(held) / 1000 < 0.26
    for other in (
        other for other in variants(name) if (other.holdout, other.depth) == (0.2, task.depth)
    ):
        assert [other.held_out(variables) for variables in drawn[:100]] == held[:100]
    for _ in range(100):
        assert task.held_out(task.sample(rng, "held_out").variables)
        assert not task.held_out(task.sample(rng, "train").variables)


def test_the_split_that_the_bundled_models_were_trained_on_never_changes():
    task = get_task("balls")
    assert stable_rank([8, 2, 5]) == 0.9388794137630612
    assert sum(map(task.held_out, task.space.survey())) == 738


@pytest.mark.parametrize(
    "holdout, bigrams",
    [
        ("bigram_up_down", {"up down"}),
        ("reverse_up_stay", {"up stay", "stay up"}),
        ("net_zero", {"up down", "down up", "stay stay"}),
        ("net_minus_1", {"down stay", "stay down"}),
        ("sequence_1", {"up up", "down down", "stay stay"}),
        ("sequence_2", {"up stay", "stay down", "down up"}),
    ],
)
def test_structured_holdouts(holdout, bigrams):
    rng, task = random.Random(0), get_task("fixed_rule", holdout=holdout)

    def seen(split):
        prompts = (task.sample(rng, split).prompt for _ in range(300))
        return {" ".join(re.search(r"are (\w+), then (\w+)", text).groups()) for text in prompts}

    assert seen("held_out") == bigrams
    assert len(seen("train")) == 9 - len(bigrams) and not seen("train") & bigrams


@pytest.mark.parametrize("name", TASKS)
def test_spec_and_description_rebuild_the_task(name):
    for task in variants(name):
        for written in (task.spec, json.loads(json.dumps(task.describe()))):
            again = get_task(written)
            assert again.spec == task.spec
            assert again.sample(random.Random(0), "train") == task.sample(random.Random(0), "train")


def test_the_ways_to_set_a_range_agree():
    ways = [
        get_task(" balls[ P = 2..12 ] "),
        get_task("balls", P=(2, 12)),
        get_task({"name": "balls", "ranges": {"P": [2, 12]}}),
    ]
    assert {task.spec for task in ways} == {"balls[P=2..12]"}
    rng = random.Random(0)
    assert {ways[0].sample(rng).values["P"] for _ in range(500)} == set(range(2, 13))


@pytest.mark.parametrize(
    "spec, message",
    [
        ("bals", "Choose from: balls, books, coins, three_hop"),
        ("", "Cannot read"),
        (None, "needs a name"),
        ({"support": "wide"}, "needs a name"),
        ("balls[suport=wide]", "no option 'suport'. Choose from: rendering, support"),
        ("balls[support=huge]", "in-domain, wide, far, ultra"),
        ("graph_path[support=wide]", "Choose from: in-domain."),
        ("relation_chain[rendering=long]", "original, compact, brief"),
        ("fixed_rule[holdout=bigram]", "bigram_up_down"),
        ("balls[holdout=1.5]", "share from 0 to below 1"),
        ("balls[prefix=maybe]", "true or false"),
        ("balls[P=12..2]", "lowest first"),
        ("balls[P=5]", "two whole numbers"),
        ("balls[depth=2]", "no option 'depth'"),
        ("chain[depth=0]", "from 1 to 32"),
        ("chain[depth=2.5]", "whole number"),
        ("chain[depth=true]", "whole number"),
        ("hops[depth=10]", "from 1 to 9"),
        ("balls[wide]", "Cannot read"),
        ("balls[support=wide", "Cannot read"),
        ("balls[support=wide,support=far]", "each option once"),
        ({"name": "balls", "ranges": {"Z": [1, 2]}}, "no numeric variable 'Z'"),
        ({"name": "balls", "ranges": [1, 2]}, "must map variables"),
        ({"name": "balls", "family": "mine"}, "not the built-in task"),
        (
            "list_filter_sum[threshold=1..1,item_1=1..1,item_2=1..1,item_3=1..1,item_4=1..1]",
            "no pro",
        ),
        ("no_such_module:task", "Cannot import"),
        ("json:loads", "has no Task 'loads'"),
        ("some/path.py:task", "write my:mine"),
    ],
)
def test_bad_task(spec, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        get_task(spec)
    assert "\n" not in str(caught.value)


OWN = """
from scit.templates import Task
shop = Task(
    name="shop",
    variables={"boxes": range(2, 10), "each": range(2, 10), "loose": range(1, 20)},
    program=lambda boxes, each, loose: {"packed": boxes * each, "answer": boxes * each + loose},
    template="<facts>{boxes} boxes of {each} and {loose} loose.</facts> How many?",
    carried=("boxes", "each"),
    intermediate="packed",
)
"""


def test_own_task_is_imported_from_a_string_and_never_from_a_description(tmp_path, monkeypatch):
    (tmp_path / "corner_shop.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    task = get_task("corner_shop:shop[loose=1..5]")
    assert task.problem({"boxes": 3, "each": 4, "loose": 5}).answer == "17"
    assert get_task(task.spec).describe() == task.describe()
    del sys.modules["corner_shop"]
    with pytest.raises(InputError, match="never imports"):
        get_task(task.describe())
    with pytest.raises(InputError, match="^This model was trained on corner_shop:shop.*--task"):
        own_tasks(SimpleNamespace(trained_on=[task.describe()]))
    assert "corner_shop" not in sys.modules and str(tmp_path) not in sys.path


@pytest.mark.parametrize(
    "change, message",
    [
        ({"template": "{a} and {c}"}, "uses 'c'"),
        ({"template": "only {a}"}, "changing b leaves the prompt as it is"),
        ({"template": "<facts>{a} and {b}"}, "Open and close <facts>"),
        ({"program": lambda a, b: {"sum": a + b}}, "uses 'answer'"),
        ({"program": lambda a, b: a + b}, "return a dict"),
        ({"program": lambda a: {"answer": a}}, "take its variables by name"),
        ({"program": lambda a, b: None}, "no problems"),
        ({"variables": {"a": range(3), "b": []}}, "at least one value"),
        ({"carried": ["z"]}, "no variable 'z'"),
        ({"intermediate": "z"}, "uses 'z'"),
        ({"program": {"answer": lambda a, z: a}}, "uses 'z'"),
        ({"program": {"sum": lambda a, b: a + b}}, "uses 'answer'"),
        ({"program": {"answer": lambda c: c, "c": lambda a, b: a}}, "c must come before"),
        ({"program": {"answer": 3}}, "must be a function"),
        ({"program": {"answer": lambda **all: 3}}, "plain parameters"),
        ({"program": {"a": lambda b: b + 20, "answer": lambda a: a}}, "not the a drawn"),
        ({"options": ["yes", "no"]}, "its options are: yes, no"),
        ({"options": "yes"}, "two or more"),
    ],
)
def test_bad_definition(change, message):
    good = {
        "variables": {"a": range(9), "b": range(9)},
        "program": lambda a, b: {"answer": a + b},
        "template": "{a} and {b}",
    }
    with pytest.raises(InputError, match=message):
        Task(name="mine", **good | change)


def test_braces_and_angle_brackets_that_mark_nothing_are_text():
    template = Template("<x>Is {a} <y>< 3</x> in {1, 2}</y>?")
    text = template.fill({"a": "{b}"})
    assert text == "Is {b} < 3 in {1, 2}?"
    assert text[slice(*template.spans({"a": "{b}"})["y"])] == "< 3 in {1, 2}"


RELEASED = {  # What version 0.1.0, whose programs were plain functions, gives for the same draws.
    "balls": "e72456a68619",
    "books": "67c505128e3d",
    "coins": "bde98c2291c4",
    "three_hop": "5064d81fd9b5",
    "conditional": "a94faba50c1d",
    "entity_lookup": "ae095a75d97e",
    "relation_chain": "4ac98c4dfead",
    "graph_path": "9aaed26eb617",
    "finite_state": "fc6b87138ba6",
    "fixed_rule": "d88534bd28ba",
    "expression_tree": "6bf3879ba000",
    "list_filter_sum": "d2d1fd2886b0",
}


@pytest.mark.parametrize("name", RELEASED)
def test_problems_are_those_of_the_release(name):
    task, rng, seen = get_task(name), random.Random(0), []
    kinds = [task.with_options(rendering=rendering) for rendering in task.wordings]
    for one in kinds + [task.with_options(support=support) for support in task.supports]:
        for split in ["train", "held_out"] * 50:
            p = one.sample(rng, split)
            seen.append([p.prompt, p.answer, p.steps, p.variables, p.values, p.fields])
    digest = hashlib.sha256(json.dumps(seen, sort_keys=True).encode()).hexdigest()
    assert digest[:12] == RELEASED[name]


@pytest.mark.parametrize("name", TASKS)
def test_setting_the_intermediate_gives_the_oracles_answer(name):
    task, rng = get_task(name), random.Random(0)
    for _ in range(100):
        own, donor = task.sample(rng), task.sample(rng)
        for value in task.causal_model.computed:
            assert task.solve(own.variables, {value: own.values[value]}) == own.values
        oracle = task.problem({**own.variables, **{v: donor.variables[v] for v in task.carried}})
        if oracle and task.intermediate:
            setting = {task.intermediate: oracle.values[task.intermediate]}
            assert task.solve(own.variables, setting)["answer"] == oracle.values["answer"]


def test_interventions_start_from_what_the_prompt_shows():
    task, variables = get_task("balls"), {"P": 5, "B": 8, "C": 2}  # 7 red, 8 blue, gives 2
    assert set(task.causal_model.inputs) == {"A", "B", "C"}
    answers = {name: task.solve(variables, {name: 4})["answer"] for name in "ABCP"}
    assert answers == {"A": 4 - 2 + 8, "B": 5 + 4, "C": 7 - 4 + 8, "P": 4 + 8}
    with pytest.raises(InputError, match="no value 'Z'"):
        task.solve(variables, {"Z": 1})


def test_a_plain_function_has_no_interventions():
    task = Task("plain", {"a": range(9)}, lambda a: {"answer": a + 1}, "{a}")
    assert task.causal_model is None and task.problem({"a": 2}).answer == "3"
    with pytest.raises(NotApplicable, match="mapping"):
        task.solve({"a": 2}, {"a": 1})


def trained_on(*specs):
    return SimpleNamespace(trained_on=[get_task(spec).describe() for spec in specs])


@pytest.mark.parametrize("asked", ["balls", "balls[holdout=0.9]", "coins[P=2..40,holdout=0.5]"])
def test_unseen_problems_were_trained_on_in_no_wording(asked):
    specs, rng = ["balls", "books[holdout=0.05]"], random.Random(0)
    tasks = list(map(get_task, specs))
    seen = {str(task.sample(rng, "train").variables) for task in tasks for _ in range(5000)}
    problems = unseen_problems(asked, 100, model=trained_on(*specs))
    assert len(problems) == 100 and not seen & {str(p.variables) for p in problems}


def test_nothing_unseen_is_said_at_once():
    with pytest.raises(InputError, match="trained on all"):
        unseen_problems("balls[holdout=0.2]", 100, model=trained_on("balls[holdout=0]"))


def test_a_bare_name_takes_the_depth_and_wording_of_training():
    model = trained_on("chain[depth=2,rendering=words]", "books")
    specs = [task.spec for task in resolve_tasks("chain+chain[depth=3]+coins", model)]
    assert specs == ["chain[depth=2,rendering=words]", "chain[depth=3]", "coins"]
    assert [task.spec for task in own_tasks(model)] == [specs[0], "books"]
