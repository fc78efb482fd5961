"""Solution graphs, on problems written for the purpose with their formulas beside them."""

import json
import random
import re

import pytest

from scit.basics import InputError
from scit.solution_graphs import (
    REASONS,
    coverage,
    graph_pair,
    graph_pairs,
    input_pairs,
    read_graphs,
)
from scit.templates import Problem


def item(question, steps, answer):
    return Problem("test", {}, {}, question, str(answer), tuple(steps.split()))


SOUND = [
    ("48 apples, half as many pears. Total?", "48/2=24 48+24=72", 72, lambda a: a * 1.5),
    ("$3 each, 14 pens, pays $50.", "3*14=42 50-42=8", 8, lambda a, b, c: c - a * b),
    ("$1,200 is shared by 8. Each?", "1200/8=150", 150, lambda a, b: a / b),
    ("A $80 coat is 25% off.", "80*.25=20 80-20=60", 60, lambda a, b: a * 0.75),
    ("She reads 15 pages a day for a week.", "15=15 15*7=105", 105, lambda a: a * 7),
    ("3/4 of 40 seats are taken.", "3/4*40=30", 30, lambda a, b, c: c * 0.75),
    ("2 boxes of 17, and twice that.", "2*17=34 34*2=68", 68, lambda a, b: 2 * a * b),
    ("5 rows of 5 and 13 more.", "5*5=25 25+13=38", 38, lambda a, b, c: a * b + c),
    ("3 bags of 5, and 15 loose.", "3*5=15 15+15=30", 30, lambda a, b, c: a * b + c),
    ("3 bags of 8 and 4 of 6.", "3*8=24 4*6=24 24+24=48", 48, lambda a, b, c, d: a * b + c * d),
    ("14 red and 14 blue.", "14+14=28", 28, lambda a, b: a + b),
    ("$50 rises by 20%.", "50*1.2=60", 60, lambda a, b: a * 6 / 5),
    (
        "18 pens at $0.25, and 6 times that.",
        "18*.25=4.5 4.5*6=27",
        27,
        lambda a, _, b, c: a * c / 4,
    ),
    ("70, 80 and 90 in 3 tests. Mean?", "70+80+90=240 240/3=80", 80, lambda *n: sum(n[:3]) / 3),
    ("4 dogs, with 13 toes on each leg.", "4*4=16 16*13=208", 208, lambda a, b: a * 4 * b),
]


@pytest.mark.parametrize("question, steps, answer, formula", SOUND)
def test_labels_match_the_formula(question, steps, answer, formula):
    def numbers(text):
        return [int(n.replace(",", "")) for n in re.findall(r"\d+(?:,\d{3})*", text)]

    for seed in range(12):
        [pair], _ = graph_pairs([item(question, steps, answer)], seed)
        assert pair.recipient == question and pair.candidates["recipient"] == str(answer)
        assert len(pair.candidates) == 4
        for source in map(pair.get, ("oracle", "random", "corruption")):
            assert int(source.answer) == formula(*numbers(source.text)) > 0
            start, end = source.fields["leaf"]
            assert source.text[:start] + source.text[end:] == question[:start] + question[end:]
        assert pair.get("corruption").answer not in (str(answer), pair.get("oracle").answer)


TRAPS = [
    ("no steps", "What is 5 and 3?", "", 8),
    ("too long", "5 and 3. " + "Think. " * 600, "5+3=8", 8),
    ("unreadable step", "5 and 3.", "len('12345678')=8", 8),
    ("unreadable step", "9 to the 9.", "9**9**9**9=8", 8),
    ("unreadable step", "5 and 3.", "(5+3=8", 8),
    ("unreadable step", "5 and 3.", "5(3)=15", 15),
    ("wrong step", "5 and 3.", "5+3=9", 9),
    ("wrong step", "5 and 0.", "5/0=0", 0),
    ("negative result", "5 less 13.", "5-13=-8", -8),
    ("answer not computed", "15 and 13, then one more.", "15+13=28", 29),
    ("unexplained number", "15 cups, 6 break, $4 each.", "9*4=36", 36),
    ("unexplained number", "4 bolts and half that much.", "4+2=6", 6),
    ("unexplained number", "5 cups and 2/5 as many more.", "5+2=7", 7),
    ("unused step", "5 at $7 or 3 at $9?", "5*7=35 3*9=27", 27),
    ("unused number", "14 and 13 board a bus that holds 40.", "14+13=27", 27),
    ("ambiguous", "2 boxes and twice as many bags.", "2*2=4 2+4=6", 6),
    ("ambiguous", "How many legs have 4 dogs?", "4*4=16", 16),
    ("ambiguous", "Ann has 17 and Bo 17. How many has Ann, twice?", "17*2=34", 34),
    ("no free number", "16 cups in a gallon. Three gallons?", "16*3=48", 48),
    ("no free number", "Six a day for 14 days. In these two weeks?", "6*14=84", 84),
    ("no free number", "13 men bid; she outbids the 13 men. Bids?", "13+13=26", 26),
    ("not solved", "Al is a wumpus. Bo is a impus. Is Al a wumpus or impus?", "", "Al is a impus."),
    ("no edit", "Al is red. True or false: Al is red.", "", "True"),
    ("no free number", "12 boxes of a dozen.", "12*12=144", 144),
    ("no free number", "Five hats and three caps.", "5+3=8", 8),
    ("too few edits", "9 shared by three.", "9/3=3", 3),
]


@pytest.mark.parametrize("reason, question, steps, answer", TRAPS, ids=[t[0] for t in TRAPS])
def test_traps_are_dropped_with_their_reason(reason, question, steps, answer):
    pairs, audit = graph_pairs([item(question, steps, answer)])
    assert not pairs and list(audit.reason) == [reason]


def test_every_reason_has_a_case():
    assert {trap[0] for trap in TRAPS} | {"duplicate", "other distance"} == set(REASONS)


def test_from_a_file_with_coverage(tmp_path):
    good = {"question": "14 and 13?", "answer": "It is <<14+13=27>>27.\n#### 27"}
    items = [{"question": "Why?", "answer": "#### 1"}, good, good]
    (path := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, items)))
    pairs, audit = graph_pairs(path)
    assert list(audit.reason) == ["no steps", "kept", "duplicate"]
    assert pairs[audit.pair[1]].recipient == audit.question[1]
    assert list(coverage(audit).share) == [1 / 3] * 3
    with pytest.raises(InputError, match="no problems"):
        graph_pairs([])


def test_a_model_keeps_only_edits_of_equal_length():
    class OddDigitsCostMore:
        def was_taught(self, question):
            return False

        def tokens(self, text):
            return [0] * len(re.findall("[13579]", text))

    for seed in range(5):
        [pair], _ = graph_pairs([item("Twice 44.", "2*44=88", 88)], seed, OddDigitsCostMore())
        assert not any(re.search("[13579]", pair.get(name).text) for name in pair.names)


def test_the_story_keeps_its_sense():
    week = item("She works 5 days a week, for $80 a day.", "5*80=400", 400)
    shift = item("An 80-page book, twice.", "80*2=160", 160)
    rise = item("It went from 47 and increased to 52. Sum?", "47+52=99", 99)
    for seed in range(20):
        days, pages, both = (pair.source for pair in graph_pairs([week, shift, rise], seed)[0])
        before, after = map(int, re.findall(r"\d+", both))
        assert int(days.split()[2]) <= 7 and pages.startswith("An 8") and before < after


def test_an_oracle_keeps_the_comparisons_that_a_solution_leans_on():
    text = "He has 54 buns. Each of 40 guests wants two. How many get no second bun?"
    for seed in range(30):
        [pair], _ = graph_pairs([item(text, "40*2=80 80-54=26", 26)], seed)
        buns, guests = map(int, re.findall(r"\d+", pair.source))
        assert int(pair.candidates["counterfactual"]) == guests - max(buns - guests, 0)


def test_svamp_may_have_numbers_that_it_does_not_need(tmp_path):
    body = "Bo had 26 buns and 17 pies. He ate 14 pies and 19 buns."
    row = {"Body": body, "Question": "Buns left?", "Equation": "( 26.0 - 19.0 )", "Answer": 7.0}
    (path := tmp_path / "SVAMP.json").write_text(json.dumps([row]))
    for seed in range(8):
        [pair], _ = graph_pairs(path, seed)
        had, pies, eaten, ate = map(int, re.findall(r"\d+", pair.source))
        assert (pies, eaten) == (17, 14) and int(pair.candidates["counterfactual"]) == had - ate


CHAIN = item("Take 13, add 14, times 17, less 19.", "13+14=27 27*17=459 459-19=440", 440)


@pytest.mark.parametrize(
    "distance, moved", [(1, [3]), ("2", [2]), ("3..", [0, 1]), ((2, 3), [0, 1, 2])]
)
def test_selecting_by_distance(distance, moved):
    found = set()
    for seed in range(12):
        [pair], audit = graph_pairs([CHAIN], seed, distance=distance)
        numbers = zip(*(re.findall(r"\d+", t) for t in (pair.recipient, pair.source)), strict=True)
        [place] = [i for i, (a, b) in enumerate(numbers) if a != b]
        assert pair.about["distance"] == audit.distance[0] == [3, 3, 2, 1][place]
        found.add(place)
    assert sorted(found) == moved
    assert list(graph_pairs([CHAIN], distance=4)[1].reason) == ["other distance"]


@pytest.mark.parametrize("distance", [0, "far", "3..2", -1, 1.5, (1, 2, 3), True])
def test_bad_distance(distance):
    with pytest.raises(InputError, match="Cannot read the distance"):
        graph_pairs([CHAIN], distance=distance)


def test_n_samples_and_agrees_with_single_problems_and_the_full_pass():
    items = [item(f"{a} and 13?", f"{a}+13={a + 13}", a + 13) for a in range(101, 301)]
    some, audit = graph_pairs(items, seed=3, n=20)
    assert len(audit) == 20 and max(audit["item"]) > 100
    whole = graph_pairs(items, seed=3)[0]
    assert some == [whole[pair.about["item"]] for pair in some]
    for pair in some:
        assert graph_pair(items[pair.about["item"]], seed=3).source == pair.source


def test_a_graph_runs_with_a_step_set_and_with_all_numbers_changed():
    [graph], _ = read_graphs([CHAIN])
    assert graph.solve({"step_1": 10})["answer"] == 10 * 17 - 19
    assert graph.solve({"step_2": 5}) is None  # 5 - 19
    donor = graph.redraw(random.Random(0))
    a, b, c, d = (int(donor.prompt[start:end]) for start, end in donor.fields.values())
    assert a != 13 and b != 14 and c != 17 and d != 19
    assert (donor.values["step_2"], donor.answer) == ((a + b) * c, str((a + b) * c - d))


KINDS = [
    start + end for start in "wu lo du zhu shro gri i ye bri ta".split() for end in ("mpus", "rpus")
]


def reached(text, name):
    """What follows about `name`, by a solver that shares nothing with the package's."""
    text = re.sub(r"(\w+us)es are", lambda m: f"Every {m[1].lower()} is", text)
    facts = re.findall(r"(\w+) is (?:an? )?((?:not )?\w+?)(?:es)?\.", text.split("True or")[0])
    known = {name}
    for _ in facts:
        known |= {end for start, end in facts if start in known}
    return known, [end for _, end in facts]


def prosqa(rng):
    """Two chains of three hops, with further arrows into the wrong option, as ProsQA has."""
    kinds = rng.sample(KINDS, 12)
    own, other, spare = ["Al", *kinds[:3]], ["Bo", *kinds[3:6]], kinds[6:]
    arrows = [edge for chain in (own, other) for edge in zip(chain, chain[1:], strict=False)]
    arrows += [("Bo", kind) for kind in spare] + [(spare[0], own[-1]), (own[1], spare[5])]
    arrows += [(kind, other[-1]) for kind in spare[1 : rng.randrange(3, 6)]]
    rng.shuffle(arrows)
    facts = [f"{'Every ' * a.islower()}{a} is a {b}." for a, b in arrows]
    query = "Is Al a {} or {}?".format(*rng.sample([own[-1], other[-1]], 2))
    return item(" ".join([*facts, query]), "", f"Al is a {own[-1]}.")


class Syllables:
    def was_taught(self, question):
        return False

    def tokens(self, text):
        return re.findall(r"\w{1,3}|\S", text)


def test_prosqa_pairs_are_right_aligned_small_and_free_of_the_shortcut():
    rng, model, shortcut = random.Random(0), Syllables(), {"recipient": [], "oracle": []}
    pairs, _ = graph_pairs([prosqa(rng) for _ in range(150)], model=model)
    assert len(pairs) == 150
    for pair in pairs:
        assert pair.names == ("recipient", "oracle", "random", "corruption")
        assert sorted(pair.options) == sorted(pair.candidates.values()) and len(pair.options) == 2
        goals = set(re.findall(r"\w+pus", " ".join(pair.options)))
        for name, answer in zip(pair.names, ["recipient", "counterfactual"] * 2, strict=True):
            known, ends = reached(pair.get(name).text, "Al")
            [right], [wrong] = goals & known, goals - known
            assert pair.get(name).answer == pair.candidates[answer] == f"Al is a {right}."
            lead = ends.count(wrong) - ends.count(right)
            shortcut.get(name, []).append(0.5 if lead == 0 else lead > 0)
        assert len(model.tokens(pair.source)) == len(model.tokens(pair.recipient))
        changed = sum(
            a != b for a, b in zip(pair.recipient.split(), pair.source.split(), strict=True)
        )
        assert changed == pair.about["changes"] <= 5
    assert sum(shortcut["recipient"]) == 150 and abs(sum(shortcut["oracle"]) / 150 - 0.5) < 0.1


@pytest.mark.parametrize("rule, claim", [(r, c) for r in ("", "not ") for c in ("", "not ")])
def test_prontoqa_pairs(rule, claim):
    decoy = "" if rule else "not "
    text = (
        f"Wumpuses are lorpuses. Every lorpus is a tumpus. Each tumpus is {rule}hot. "
        "Fae is a yimpus. "
        f"Impuses are {decoy}hot. Yimpuses are gorpuses. Fae is a wumpus. "
        f"True or false: Fae is {claim}hot."
    )
    for distance in (1, 2):
        [pair], _ = graph_pairs([item(text, "", rule == claim)], 0, Syllables(), distance=distance)
        assert (
            pair.options == ("True", "False")
            and len(pair.names) == 4
            and " a impus" not in pair.source
        )
        assert pair.candidates["counterfactual"] == str(rule != claim)
        for source in map(pair.get, pair.names):
            assert source.answer == str(f"{claim}hot" in reached(source.text, "Fae")[0])
            assert len(Syllables().tokens(source.text)) == len(Syllables().tokens(text))


def test_numbers_outside_a_small_vocabulary_are_passed_over():
    class UpToFifty:
        def was_taught(self, question):
            return False

        def tokens(self, text):
            if any(int(n) > 50 for n in re.findall(r"\d+", text)):
                raise InputError("This model's vocabulary lacks that number.")
            return text.split()

    for seed in range(5):
        [pair], _ = graph_pairs([item("34 and 13?", "34+13=47", 47)], seed, UpToFifty())
        assert max(map(int, pair.candidates.values())) <= 50


@pytest.mark.parametrize("question, steps, answer, formula", SOUND)
def test_each_input_changes_alone(question, steps, answer, formula):
    inputs = input_pairs(item(question, steps, answer), 1, Syllables())
    assert any(one.pair for one in inputs)
    for one in inputs:
        assert (one.reason == "kept") == (one.pair is not None)
        if one.pair:
            start, end = one.span
            twin = one.pair.source
            assert twin[:start] + twin[end:] == question[:start] + question[end:]
            numbers = [int(n.replace(",", "")) for n in re.findall(r"\d+(?:,\d{3})*", twin)]
            assert int(one.pair.candidates["counterfactual"]) == formula(*numbers) != answer


def test_each_input_has_its_distance_or_its_reason():
    def reasons(question, steps, answer, model=None):
        inputs = input_pairs(item(question, steps, answer), model=model)
        return [one.distance if one.pair else one.reason for one in inputs]

    class OnlyFourteen:
        def was_taught(self, question):
            return False

        def tokens(self, text):
            return re.findall(r"14|\S", text)

    pens = "$3 each, 14 pens, pays $50.", "3*14=42 50-42=8", 8
    assert reasons(*pens) == [2, 2, 1]
    assert reasons(*pens, OnlyFourteen()) == [2, "unequal lengths", 1]
    assert reasons("A $80 coat is 25% off.", "80*.25=20 80-20=60", 60) == [2, "not a plain number"]
    assert (
        reasons("70, 80 and 90 in 3 tests.", "70+80+90=240 240/3=80", 80)[3] == "tied to the story"
    )
    assert reasons("5 and 3.", "5+3=9", 9) == ["wrong step"] * 2
    assert reasons("Why?", "", 9) == ["no steps"]


def test_a_puzzle_has_one_input():
    rng = random.Random(0)
    for puzzle in (prosqa(rng) for _ in range(10)):
        [edit] = input_pairs(puzzle, 0, Syllables())
        start, end = edit.span
        assert edit.pair.source == graph_pair(puzzle, 0, Syllables()).source
        assert edit.pair.source.startswith(puzzle.prompt[:start])
        assert edit.pair.source.endswith(puzzle.prompt[end:])
