"""Solution graphs, on problems written for the purpose with their formulas beside them."""

import json
import re

import pytest

from scit.basics import InputError
from scit.solution_graphs import REASONS, coverage, graph_pairs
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
    ("non-integer result", "15 shared by 6.", "15/6=2.5", 2.5),
    ("negative result", "5 less 13.", "5-13=-8", -8),
    ("answer not computed", "15 and 13, then one more.", "15+13=28", 29),
    ("unexplained number", "15 cups, 6 break, $4 each.", "9*4=36", 36),
    ("unexplained number", "$50 rises by 20%.", "50*1.2=60", 60),
    ("ambiguous result", "3 bags of 5, and 15 loose.", "3*5=15 15+15=30", 30),
    ("ambiguous result", "3 bags of 8 and 4 of 6.", "3*8=24 4*6=24 24+24=48", 48),
    ("unused step", "5 at $7 or 3 at $9?", "5*7=35 3*9=27", 27),
    ("unused number", "14 and 13 board a bus that holds 40.", "14+13=27", 27),
    ("ambiguous leaf", "2 boxes and twice as many bags.", "2*2=4 2+4=6", 6),
    ("ambiguous leaf", "How many legs have 4 dogs?", "4*4=16", 16),
    ("ambiguous leaf", "14 red and 14 blue.", "14+14=28", 28),
    ("ambiguous leaf", "12 boxes of a dozen.", "12*12=144", 144),
    ("number words", "Five hats and three caps.", "5+3=8", 8),
    ("too few edits", "9 shared by three.", "9/3=3", 3),
]


@pytest.mark.parametrize("reason, question, steps, answer", TRAPS, ids=[t[0] for t in TRAPS])
def test_traps_are_dropped_with_their_reason(reason, question, steps, answer):
    pairs, audit = graph_pairs([item(question, steps, answer)])
    assert not pairs and list(audit.reason) == [reason]


def test_every_reason_has_a_case():
    assert {trap[0] for trap in TRAPS} | {"duplicate"} == set(REASONS)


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
        def tokens(self, text):
            return [0] * len(re.findall("[13579]", text))

    for seed in range(5):
        [pair], _ = graph_pairs([item("Twice 44.", "2*44=88", 88)], seed, OddDigitsCostMore())
        assert not any(re.search("[13579]", pair.get(name).text) for name in pair.names)
