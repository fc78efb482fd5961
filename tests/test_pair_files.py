"""Files of pairs and questions, as people save them."""

import json

import pandas as pd
import pytest

from scit.basics import InputError
from scit.pair_files import read_pairs, read_questions, write_pairs
from scit.pairs import Pair, Source

HEADER = "recipient_prompt,source_prompt,recipient_answer,counterfactual_answer"
ROWS = [
    ['Zoë has 5; add 8, then "stop".\nAnswer:', "Add 11, 8.\nAnswer:", 13, 19],
    ["None", "NA", 1200, 2.5],
]
TABLE = pd.DataFrame(ROWS, columns=HEADER.split(","))
EXPECTED = [Pair(a, b, {"counterfactual": y, "recipient": x}) for a, b, x, y in ROWS]
CLEAN, LINES = TABLE.to_csv(index=False), TABLE.to_json(orient="records", lines=True)
CLEAN_TABS = TABLE.to_csv(index=False, sep="\t")
SAVED = {
    "clean.csv": CLEAN,
    "semicolon.csv": TABLE.to_csv(index=False, sep=";", decimal=","),
    "tabs.tsv": TABLE.to_csv(index=False, sep="\t"),
    "decimal-comma.tsv": CLEAN_TABS.replace("2.5", "2,5"),
    "decomposed.csv": CLEAN.replace("ë", "e\u0308"),
    "currency.csv": CLEAN.replace("1200", '"$1,200.00"'),
    "total.csv": CLEAN + "Total,,1213,21.5\n",
    "bom-crlf.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "index.csv": TABLE.to_csv(),
    "headers.csv": TABLE.rename(columns=lambda c: c.replace("_", " ").title()).to_csv(),
    "title.csv": 'My "best" pairs; v2, final\n\n' + CLEAN,
    "blank-rows.csv": CLEAN.replace("None", "\n,,,\n  \nNone") + "\n\n",
    "thousands.csv": CLEAN.replace("1200", '"1,200"'),
    "exponent.csv": CLEAN.replace("13,", "1.3E+01,"),
    "no-break.csv": CLEAN.replace("1200", "1 200").replace(" ", "\u00a0"),
    "full-width.csv": CLEAN.replace("2.5", "２．５"),
    "exponent.jsonl": LINES.replace("1200", "1.2e3"),
    "reordered.csv": TABLE.iloc[:, ::-1].assign(notes="x", donor_answer=None).to_csv(index=False),
    "joined.csv": TABLE[:1].to_csv(index=False) + TABLE[1:].to_csv(index=False),
    "lines.jsonl": LINES,
    "bom-crlf.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.txt": LINES.replace("recipient_prompt", "Recipient Prompt"),
    "list.json": TABLE.to_json(orient="records", indent=2),
}


def saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_pairs(tmp_path, name):
    assert read_pairs(saved(tmp_path, name, SAVED[name])) == EXPECTED


def test_further_columns_give_candidates_and_sources(tmp_path):
    extra = "donor_prompt,donor_answer,same_answer_prompt,same_answer_answer,near_miss_answer"
    [pair] = read_pairs(saved(tmp_path, "p.csv", f"{HEADER},{extra}\na,b,1,2,c,3,d,2,007\n"))
    answers = {"recipient": "1", "counterfactual": "2", "donor": "3", "near_miss": "007"}
    assert pair.candidates == answers
    assert (pair.get("donor").text, pair.get("same_answer").answer) == ("c", "2")


GOOD = json.dumps(dict(zip(HEADER.split(","), ["a", "b", 1, 2], strict=True)))
BAD = [
    ("p.csv", "", "Missing column recipient_prompt"),
    ("p.csv", HEADER, "has no rows"),
    ("p.csv", HEADER.replace("source", "donor") + "\na,b,1,2", "Missing column source_prompt"),
    ("p.csv", f"{HEADER},Recipient Answer\na,b,1,2,3", "recipient_answer appears twice"),
    ("p.csv", f'Title\n{HEADER}\n"a\nb",b,1,2\n\na,b,,2', "row 5: recipient_answer is empty"),
    ("p.csv", f"{HEADER}\na,b,1", "row 2: counterfactual_answer is empty"),
    ("p.csv", f"{HEADER}\na,b,2,2.0", "row 2: Duplicate candidates"),
    ("p.csv", f"{HEADER}\na, then b,b,1,2", "row 2: there are more cells"),
    ("p.csv", f"{HEADER},,\na, then b,b,1,2,,", "row 2: there are more cells"),
    ("p.csv", f"{HEADER},notes\na, then b,b,1,2,\nc,d,3,4,", "row 2: there are more cells"),
    ("p.csv", f'{HEADER}\na,b,1,2\n"a,b,1,2\n', "row 3: unexpected end"),
    ("p.csv", f"{HEADER}\na,b,1.23E+15,2", "row 2: .* in full"),
    ("p.csv", f"{HEADER}\na,b,#REF!,2", "row 2: .* in full"),
    ("p.csv", f"{HEADER}\na,b,1.234,2".replace(",", ";"), "row 2: .* thousands or a decimal"),
    ("p.csv", f"{HEADER},x_prompt,x_answer\na,b,1,2,c,3\na,b,1,2,,", "row 3: x_prompt is empty"),
    ("p.csv", CLEAN.encode("cp1252"), "not UTF-8"),
    ("p.csv", f"{HEADER}\na,b,NaN,2", "row 2: .* among numbers"),
    ("p.csv", f"{HEADER}\na,b,(5),2", "row 2: .* may be a negative"),
    ("p.csv", f"{HEADER}\na,b,2-Jan,2", "row 2: .* in full"),
    ("p.csv", f'{HEADER}\na,b,"2,5",2', "row 2: .* a decimal or a list"),
    ("p.csv", f"{HEADER},context\na,b,1,2,Bo has 4.", "row 2: context .* part of the question"),
    ("p.csv", f"{HEADER},options\na,b,yes,so,yes|no", "row 2: .* not among the options"),
    ("p.tsv", HEADER.replace(",", "\t") + "\na\tb\t1,250\t2", "row 2: .* thousands or a decimal"),
    ("p.parquet", "PAR1", "not a whole Parquet"),
    ("p.jsonl", GOOD.replace('"a"', r'"a \ud83d"'), "line 1: .* half of a character"),
    ("p.jsonl", "", "has no rows"),
    ("p.jsonl", f"{GOOD}\n\n{GOOD[:-9]}", "line 3: not valid JSON"),
    ("p.jsonl", f"{GOOD}\n7", "line 2: Expected an object"),
    ("p.jsonl", GOOD.replace("1", "null"), "line 1: recipient_answer is empty"),
    ("p.jsonl", GOOD.replace("1", "NaN"), "line 1: recipient_answer is empty"),
    ("p.jsonl", GOOD.replace("1", "[1]"), "line 1: recipient_answer must be text"),
    ("p.jsonl", GOOD.replace("source", "other"), "line 1: Missing column source_prompt"),
    ("p.jsonl", GOOD[:-1] + ', "recipient_answer": 3}', "appears twice"),
]


@pytest.mark.parametrize("name, text, message", BAD, ids=[case[2] for case in BAD])
def test_bad_file(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message) as caught:
        read_pairs(saved(tmp_path, name, text))
    assert name in str(caught.value) and "\n" not in str(caught.value)


def test_missing_file_and_folder(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(InputError, match="Cannot read"):
            read_pairs(path)


@pytest.mark.parametrize("limit", ["pairs.tables.MAX_BYTES", "pair_files.MAX_PAIRS"])
def test_size_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"scit.{limit}", 1)
    with pytest.raises(InputError, match="Use a sample"):
        read_pairs(saved(tmp_path, "p.csv", CLEAN))


@pytest.mark.parametrize(
    "item",
    [
        {"answer": "First <<4*300=1200>>1200.\nThen <<1200+5=1205>>1205.\n#### 1,205"},
        {"answer": 1205, "steps": ["<<4*300=1200>>", "<<1200+5=1205>>"]},
        {"answer": 1205.0, "steps": ["4*300=1200", "1200+5=1205"]},
        {"answer": "1205", "cot": "<<4*300=1200>> <<1200+5=1205>>"},
    ],
)
def test_question_formats(tmp_path, item):
    table = pd.DataFrame([{"Question": "How many?", **item}])
    texts = {"q.jsonl": table.to_json(orient="records", lines=True), "q.csv": table.to_csv()}
    for name, text in texts.items():
        [problem] = read_questions(saved(tmp_path, name, text))
        assert (problem.prompt, problem.answer) == ("How many?", "1205")
        assert problem.steps == ("4*300=1200", "1200+5=1205")


SVAMP = {"ID": "x-1", "Body": "Bo has 4 pens.", "Question": "How many?", "Answer": 4.0}
LAYOUTS = [
    ("How many?||<<2*2=4>> #### 4\r\n\r\n", "How many?", "4", ("2*2=4",), ()),
    ("Is a||b?|| #### 1,200", "Is a||b?", "1200", (), ()),
    ("question\tanswer\nHalf of 5?\t2,5\nTotal\t2,5", "Half of 5?", "2.5", (), ()),
    (",question,answer\n0,Half?,1/2\nGrand total,,0.5", "Half?", "1/2", (), ()),
    (
        SVAMP | {"Equation": "( 2.0 * ( 5.0 - 3.0 ) )"},
        "Bo has 4 pens. How many?",
        "4",
        ("5-3=2", "2*2=4"),
        (),
    ),
    (
        SVAMP | {"Equation": "( ( 2.0 - 3.0 ) + 5.0 )"},
        "Bo has 4 pens. How many?",
        "4",
        ("((2-3)+5)=4",),
        (),
    ),
    (
        SVAMP | {"question_concat": "Bo has 4 pens. How many?"},
        "Bo has 4 pens. How many?",
        "4",
        (),
        (),
    ),
    (
        {"question": "True or false: 1 < 2.", "answer": True},
        "True or false: 1 < 2.",
        "True",
        (),
        ("True", "False"),
    ),
    (
        {"question": "Is Al a wug or dax?", "answer": "Al is a dax.", "edges": [[0, 1]]},
        "Is Al a wug or dax?",
        "Al is a dax.",
        (),
        ("Al is a wug.", "Al is a dax."),
    ),
    (
        {"question": "Red or blue?", "answer": "red", "choices": ["red", "blue"]},
        "Red or blue?",
        "red",
        (),
        ("red", "blue"),
    ),
    (
        {"question": "Why?", "answer": 1, "notes": "I checked this one twice, by hand."},
        "Why?",
        "1",
        (),
        (),
    ),
]


@pytest.mark.parametrize("content, prompt, answer, steps, options", LAYOUTS)
def test_layouts(tmp_path, content, prompt, answer, steps, options):
    text = content if isinstance(content, str) else json.dumps([content], indent=4)
    [p] = read_questions(saved(tmp_path, "q.txt", text))
    assert (p.prompt, p.answer, p.steps, p.options) == (prompt, answer, steps, options)


def test_parquet(tmp_path):
    pd.DataFrame([SVAMP | {"steps": ["2*2=4"]}]).to_parquet(tmp_path / "q.parquet")
    [p] = read_questions(tmp_path / "q.parquet")
    assert (p.prompt, p.answer, p.steps) == ("Bo has 4 pens. How many?", "4", ("2*2=4",))


@pytest.mark.parametrize(
    "content, message",
    [
        ("question\nWhy?", "Missing column answer"),
        ("question,answer\nWhy?,So ####", "row 2: Nothing follows"),
        ("Why?|| #### 1\nHow? #### 2", "line 2: write it as"),
        ("question,answer,option_a\nWhich?,A,red", "option_a .* part of the question"),
        ([{"question": "How many?", "answer": 7, "setup": "Bo has 7."}], "setup .* part of the"),
        ([{"question": "Who?", "answer": 7, "rules": ["All wugs are red."]}], "rules .* part of"),
        ([{"question": "Which?", "answer": "C", "choices": ["red", "blue"]}], "not one of two"),
        ([{"question": "12 mod 4?", "answer": 3, "choices": [*"1230"]}], "text or its index"),
        ([{"question": "Which?", "answer": "A", "choices": ["red", None]}], "list of texts"),
        ([{"question": "Add number0 and number1.", "answer": 7}], "item 1: number0 stands for"),
        ([{"question": "Sum?", "answer": "She has 12 + 5 = 17 shells."}], "no final answer"),
        ([{"question": "Sum?", "answer": "She has 12. Then she finds 5 more."}], "no final answer"),
        ([{"question": "Sum?", "answer": 1, "code": "print(7 - 6)"}], "code .* part of"),
        ([{"instruction": "Add these.", "input": "3 4", "answer": 7}], "input .* part of"),
        ("What is 3 and 4?\t7\nAnd 1 and 2?\t3", "Missing column question.* need names"),
        ([SVAMP, SVAMP | {"Body": None}], "item 2: body is empty"),
        ([SVAMP | {"Body": "Bo \ud83d"}], "item 1: .* half of a character"),
    ],
)
def test_bad_questions(tmp_path, content, message):
    text = content if isinstance(content, str) else json.dumps(content)
    with pytest.raises(InputError, match=message):
        read_questions(saved(tmp_path, "q.txt", text))


def test_n_is_a_seeded_sample_of_a_sorted_file(tmp_path):
    path = saved(tmp_path, "q.txt", "".join(f"Say {i}.|| #### {i}\n" for i in range(1000)))
    some = read_questions(path, 100, seed=1)
    assert 400 < sum(int(problem.answer) for problem in some) / 100 < 600
    assert read_questions(path, 10, seed=1) == some[:10] != read_questions(path, 10, seed=2)
    assert len(read_questions(path, 5000)) == 1000


def test_options_and_distance_survive_a_file(tmp_path):
    labels, sources = {"counterfactual": "no", "recipient": "yes"}, {"random": Source("c", "yes")}
    about = {"distance": 2, "edit": "arrows", "shortcut": 0.5}
    pair = Pair("a", "b", labels, sources, options=["yes", "no"], about=about)
    write_pairs([pair], tmp_path / "p.jsonl")
    assert read_pairs(tmp_path / "p.jsonl") == [pair]
