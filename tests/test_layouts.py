"""Benchmarks as the Hub and their authors export them. The rows were written for these tests."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scit.basics import InputError
from scit.pair_files import (
    holds_pairs,
    pair_record,
    read_columns,
    read_pairs,
    read_questions,
    write_pairs,
)
from scit.pairs import Pair, Source, make_pairs
from scit.pairs.tables import data_files, is_problem_file
from scit.solution_graphs import graph_pair

STORY, ASK = "Mia has 12 shells and finds 5 more.", "How many has she?"
SHELLS = f"{STORY} {ASK}"
WORKED = "She has 12 + 5 = <<12+5=17>>17 shells.\n#### 17"
OTHER = "Leo has 3 shells and finds 4 more. How many has he?"
PLAIN = (SHELLS, "17", (), ())
STEPPED = (SHELLS, "17", ("12+5=17",), ())
CHOSEN = (f"{SHELLS}\nA. 7\nB. it's 17\nC. None", "B", (), ("A", "B", "C"))
TEXTS = ["7", "it's 17", "None"]

LAYOUTS = {
    "GSM-Symbolic": (
        {"id": 0, "instance": 3, "question": SHELLS, "answer": "12 + 5 = 17 shells\n#### 17"}
        | {"original_id": 9, "original_question": OTHER, "original_answer": "3 + 4 = 7\n#### 7"}
        | {"canary": "This sentence marks the file, to be found in a corpus."},
        PLAIN,
    ),
    "GSM-Plus": (
        {"question": SHELLS, "solution": WORKED, "answer": "17", "perturbation_type": "a b"}
        | {"seed_question": OTHER, "seed_solution": "<<3+4=7>>\n#### 7", "seed_answer": "7"},
        STEPPED,
    ),
    "GSM-Hard": (
        {"input": SHELLS, "code": f'\ndef solution():\n    """{OTHER}"""\n    return 12 + 5'}
        | {"target": 17.000000000000004},
        PLAIN,
    ),
    "MultiArith": ({"question": SHELLS, "final_ans": "17"}, PLAIN),
    "MultiArith's own": (
        {"iIndex": 0, "lAlignments": [8, 28], "lEquations": ["X=(12.0+5.0)"]}
        | {"lSolutions": [17.0], "sQuestion": SHELLS},
        STEPPED,
    ),
    "MAWPS": (
        {"Question": f"Mia has N_00 shells and finds N_01 more. {ASK}"}
        | {"Equation": "N_00 + N_01", "Answer": 17.0, "Numbers": "12.0 5.0"},
        STEPPED,
    ),
    "MAWPS in prefix form": (
        {"Question": f"Mia has number0 shells and finds number1 more. {ASK}", "Numbers": "12 5"}
        | {"Equation": "+ number0 number1", "Answer": 17.0, "group_nums": [1, 2, 3, 4, 5, 6]}
        | {"Body": "Mia has number0 shells and finds number1 more.", "Ques_Statement": ASK},
        STEPPED,
    ),
    "Calc-MAWPS": (
        {"id": "m1", "question": SHELLS, "chain": "<gadget>12 + 5</gadget> <result>17</result>"}
        | {"result": "17", "result_float": 17.0, "equation": "x=12+5", "expression": "12+5"},
        STEPPED,
    ),
    "ASDiv": (
        {"body": STORY, "question": ASK, "solution_type": "Addition"}
        | {"answer": "17 (shells)", "formula": "12+5=17"},
        STEPPED,
    ),
    "MGSM": (
        {"question": SHELLS, "answer": None, "answer_number": 17, "equation_solution": None},
        PLAIN,
    ),
    "MGSM's examples": (
        {"question": SHELLS, "answer": "Sie hat 12 + 5 = 17. Die Antwort ist 17."}
        | {"answer_number": 17, "equation_solution": "12 + 5 = 17."},
        PLAIN,
    ),
    "MATH-500": (
        {"problem": SHELLS, "solution": r"We add, and so she has $\boxed{\sqrt{289}}$ of them."}
        | {"answer": r"\sqrt{289}", "subject": "Algebra", "level": 1, "unique_id": "test/1.json"},
        (SHELLS, r"\sqrt{289}", (), ()),
    ),
    "MATH": (
        {"problem": SHELLS, "level": "Level 1", "solution": r"So $\boxed{\frac{\sqrt{4}}{2}}$."},
        (SHELLS, r"\frac{\sqrt{4}}{2}", (), ()),
    ),
    "AQuA": (
        {"question": SHELLS, "options": ["A)7", "B)it's 17", "C)None"]}
        | {"rationale": "We add 12 and 5, so the answer is B.", "correct": "B"},
        CHOSEN,
    ),
    "CommonsenseQA": (
        {"id": "1a", "question": SHELLS, "question_concept": "shells"}
        | {"choices": {"label": [*"ABC"], "text": TEXTS}, "answerKey": "B"},
        CHOSEN,
    ),
    "MMLU": ({"question": SHELLS, "subject": "sums", "choices": TEXTS, "answer": 1}, CHOSEN),
    "MMLU in columns": (
        {"Question": SHELLS, **dict(zip("ABC", TEXTS, strict=True)), "Answer": "B"},
        CHOSEN,
    ),
    "labels that are digits": (
        {"question": SHELLS, "choices": {"text": TEXTS, "label": [*"123"]}, "answerKey": "2"},
        CHOSEN,
    ),
    "an option's text": ({"question": SHELLS, "options": TEXTS, "answer": "it's 17"}, CHOSEN),
    "options in both places": ({"question": CHOSEN[0], "options": TEXTS, "answer": "B"}, CHOSEN),
    "options in the question": ({"question": CHOSEN[0], "answer": "B"}, CHOSEN),
    "a stated answer": (
        {"question": SHELLS, "answer": "She has 12 + 5 shells. The answer is 17."},
        PLAIN,
    ),
    "lists": (
        {"question": SHELLS, "steps": ["12+5=17", "17*1=17"], "answer": 17}
        | {"idx_to_symbol": ["Tom", "Ava", "wug", "dax", "blick", "fep"], "edges": [[0, 1]] * 4},
        (SHELLS, "17", ("12+5=17", "17*1=17"), ()),
    ),
}


def save_arrow(table, path):
    path.parent.mkdir(exist_ok=True, parents=True)
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table)


def lines(table):
    return "".join(json.dumps(row) + "\n" for row in table.to_pylist())


SAVERS = {
    "q.jsonl": lambda table, path: path.write_text(lines(table)),
    "q.jsonl.gz": lambda table, path: path.write_bytes(gzip.compress(lines(table).encode())),
    "q.csv": lambda table, path: table.to_pandas().to_csv(path),  # lists as NumPy prints them
    "q.csv.gz": lambda table, path: pd.DataFrame(table.to_pylist()).to_csv(path, index=False),
    "q.json": lambda table, path: table.to_pandas().to_json(path),
    "columns.json": lambda table, path: path.write_text(json.dumps(table.to_pydict())),
    "split.json": lambda table, path: table.to_pandas().to_json(path, orient="split"),
    "q.parquet": pq.write_table,
    "q.feather": lambda table, path: table.to_pandas().to_feather(path),
    "saved": lambda table, path: save_arrow(table, path / "data-00000-of-00001.arrow"),
}


def parts(problem):
    return problem.prompt, problem.answer, problem.steps, problem.options


def jsonl(tmp_path, *rows):
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "q.jsonl"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_in_each_form(tmp_path, layout):
    row, expected = LAYOUTS[layout]
    for name, save in SAVERS.items():
        save(pa.Table.from_pylist([row]), tmp_path / name)
        [problem] = read_questions(tmp_path / name)
        assert parts(problem) == expected, name
        assert is_problem_file(str(tmp_path / name)) and not holds_pairs(tmp_path / name)
    if expected == STEPPED:
        assert graph_pair(problem).recipient == SHELLS


def test_options_inside_the_question_object(tmp_path):
    choices = [{"label": label, "text": text} for label, text in zip("ABC", TEXTS, strict=True)]
    row = {"answerKey": "B", "question": {"stem": SHELLS, "choices": choices}}
    assert parts(read_questions(jsonl(tmp_path, row))[0]) == CHOSEN


@pytest.mark.parametrize("answer, message", [("", "answer is empty"), ("E", "'E' is not one of")])
def test_a_bad_answer_beside_columns_of_options_is_named(tmp_path, answer, message):
    good = LAYOUTS["MMLU in columns"][0]
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        read_questions(jsonl(tmp_path, good, good, good | {"Answer": answer}))


def test_an_index_is_told_from_a_text_by_the_file_or_the_user(tmp_path):
    modulo = {"question": "12 mod 4 is 1, 2, 3 or 0?", "choices": [*"1230"], "answer": 3}
    assert read_questions(jsonl(tmp_path, modulo, LAYOUTS["MMLU"][0]))[0].answer == "D"
    path = jsonl(tmp_path, modulo)
    assert read_questions(path, columns={"answer_index": "answer"})[0].answer == "D"
    assert read_questions(path, columns={"answer_text": "answer"})[0].answer == "3"
    from_one = [{"question": "Which?", "choices": ["x", "y"], "answer": n} for n in (1, 2)]
    assert [p.answer for p in read_questions(jsonl(tmp_path, *from_one))] == ["A", "B"]


def test_the_hubs_class_names_and_single_precision(tmp_path):
    features = {"answer": {"names": ["no", "yes"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path = tmp_path / "q.parquet"
    pq.write_table(pa.table({"question": ["Is it?"], "answer": [1]}, metadata=metadata), path)
    assert read_questions(path)[0].answer == "yes"
    pq.write_table(pa.table({"question": ["A tenth?"], "answer": pa.array([0.1], "float32")}), path)
    assert read_questions(path)[0].answer == "0.1"


def test_folders_of_shards_and_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data-00001-of-00002", "data-00000-of-00002", "cache-3f"):
        save_arrow(pa.table({"question": [name], "answer": [1]}), Path(f"set/test/{name}.arrow"))
    Path("set/dataset_dict.json").write_text("{}")
    assert [problem.prompt[5:10] for problem in read_questions("set")] == ["00000", "00001"]
    assert len(data_files("set")) == 2
    save_arrow(pa.table({"question": ["?"], "answer": [1]}), Path("set/train/data.arrow"))
    with pytest.raises(InputError, match="Name set.test or set.train"):
        read_questions("set")
    Path("balls").mkdir()
    assert is_problem_file("set") and is_problem_file("absent.parquet")
    assert not any(map(is_problem_file, ["balls", "my.py:task", "balls[holdout=0.5]", None]))


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("q.jsonl.gz", b"plain", "not a whole gzip"),
        ("q.jsonl.gz", gzip.compress(b"{}" * 40, mtime=0)[:-9], "not a whole gzip"),
        ("q.jsonl.gz", gzip.compress(b" " * 5000, mtime=0), "Use a sample"),
        ("q.arrow", b"", "not a whole Arrow"),
        ("q.xlsx", b"PK", "save it as CSV"),
    ],
)
def test_damaged_and_oversized_files(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr("scit.pairs.tables.MAX_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_questions(tmp_path / name)


def test_users_name_their_own_columns(tmp_path):
    row = {"Set Up": STORY, "text": ASK, "gold": 17, "answer": 3, "how": WORKED, "draft": OTHER}
    path = jsonl(tmp_path, row)
    given = ["question=text", "context=Set Up", "answer=gold", "solution=how", "ignore=draft"]
    [problem] = read_questions(path, columns=read_columns(given))
    assert parts(problem) == STEPPED and problem.reasoning == ""
    for texts, message in [
        (["question"], "ROLE=NAME"),
        (["answer=a", "answer=b"], "twice"),
        (["riddle=text"], "no role 'riddle'"),
        (["question=txt"], "Missing column txt"),
        (["question=text", "steps=hw"], "no column 'hw' for steps"),
    ]:
        with pytest.raises(InputError, match=message):
            read_questions(path, columns=read_columns(texts))


def test_own_columns_of_pairs(tmp_path):
    path = jsonl(tmp_path, {"clean": "a", "corrupt": "b", "x": 1, "y": 2.0, "hint": "Think."})
    columns = {"recipient_prompt": "clean", "source_prompt": "corrupt", "ignore": "hint"}
    columns |= {"recipient_answer": "x", "counterfactual_answer": "y"}
    assert holds_pairs(path, columns)
    assert read_pairs(path, columns=columns) == [
        Pair("a", "b", {"recipient": "1", "counterfactual": "2"})
    ]


def test_a_file_brings_its_reasoning_only_in_that_role(tmp_path):
    path = jsonl(tmp_path, {"question": SHELLS, "answer": WORKED})
    assert read_questions(path)[0].reasoning == ""
    [problem] = read_questions(path, columns={"reasoning": "answer"})
    assert (parts(problem), problem.reasoning) == (STEPPED, "She has 12 + 5 = 17 shells.")
    pair = graph_pair(problem)
    assert (pair.get("recipient").reasoning, pair.get("oracle").reasoning) == (
        problem.reasoning,
        "",
    )
    path = jsonl(tmp_path, {"question": SHELLS, "answer": 17, "Reasoning": "Add.\nDone."})
    assert read_questions(path)[0].reasoning == "Add.\nDone."


OWN = Pair(
    "a ",
    "b",
    {"recipient": "1.0", "Near Miss": "(5)", "counterfactual": "2"},
    {"random": Source("c", "2", reasoning="c, so 2")},
    about={"distance": 2},
    recipient_reasoning="a, so 1",
    source_reasoning="b, so 2",
)


def test_reasoning_survives_a_file_of_pairs(tmp_path):
    labels = {"counterfactual": "2", "recipient": "1"}
    pair = Pair("a", "b", labels, OWN.sources, recipient_reasoning="a", source_reasoning="b")
    write_pairs([pair], tmp_path / "p.jsonl")
    assert read_pairs(tmp_path / "p.jsonl") == [pair]


def test_stored_pairs_come_back_whole(tmp_path):
    for pairs in (make_pairs("balls", 3), make_pairs("chain", 3), [OWN]):
        table = pd.DataFrame(map(pair_record, pairs)).rename_axis("pair").reset_index()
        table.to_parquet(tmp_path / "pairs.parquet")
        assert holds_pairs(tmp_path) and read_pairs(tmp_path) == pairs
    pairs = make_pairs("balls", 3)
    table = pd.DataFrame(map(pair_record, pairs)).drop(columns="details")  # as format 2 stored it
    table.to_parquet(tmp_path / "pairs.parquet")
    for before, after in zip(pairs, read_pairs(tmp_path / "pairs.parquet"), strict=True):
        assert (after.candidates, after.names) == (before.candidates, before.names)
        assert after.get("donor") == Source(before.get("donor").text, before.get("donor").answer)
