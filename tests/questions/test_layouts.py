"""Layouts and ways of saving that the round trip does not generate."""

import datetime
import gzip
import io

import openpyxl
import pytest

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")

EXPECTED = [("Who barks?", ("cat", "dog", "eel"), 1), ("Who swims?", ("eel", "owl", "ant"), 0)]
BODY = "Who barks?,cat,dog,eel,B\nWho swims?,eel,owl,ant,A\n"
CLEAN = "question,A,B,C,answer\n" + BODY
RECORDS = [{"question": t, "options": o, "answer": "ABC"[a]} for t, o, a in EXPECTED]
SAME = {
    "title and empty rows": "Animal quiz,,,,\n\n" + CLEAN.replace("B\n", "B\n,,,,\n"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "old line ends": CLEAN.replace("\n", "\r"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "repeated header": CLEAN.replace("B\n", "B\nquestion,A,B,C,answer\n"),
    "remarks": "Question Text,Option (A),Option (B),Option (C),Correct Answer (A-C)\n" + BODY,
    "one name thrice": "question,option,option,option,answer\n" + BODY,
    "shuffled columns": "key,C,q,A,B\nB,eel,Who barks?,cat,dog\nA,ant,Who swims?,eel,owl\n",
    "column as answer": "q,opt1,opt2,opt3,key\n" + BODY.replace("B", "opt2").replace("A", "Opt 1"),
    "no header": BODY,
    "no header, id, topic": "1,pets,Who barks?,cat,dog,eel,dog\n2,sea,Who swims?,eel,owl,ant,eel\n",
    "no header, a number last": BODY.replace("\n", ",3\n"),
    "no header, a remark last": BODY.replace("\n", ",easy\n"),
    "no header, letter and text": BODY.replace("B\n", "B,dog\n").replace("A\n", "A,eel\n"),
    "no header, text and number": BODY.replace("B\n", "dog,1\n").replace("A\n", "eel,4\n"),
    "no header, number and remark": BODY.replace("B\n", "1,easy\n").replace("A\n", "0,hard\n"),
    "no header, one cell": "Who barks?,cat|dog|eel,B,easy\nWho swims?,eel|owl|ant,A,hard\n",
    "no header, a remark on the first": BODY.replace("B\n", "B,see the notes\n"),
    "no header, a remark on the last": BODY.replace("A\n", "A,see the notes\n"),
    "no header, number and seconds": BODY.replace("B\n", "1,20\n").replace("A\n", "0,30\n"),
    "no header, a title": "Animal quiz\n" + BODY.replace("\n", ",easy\n"),
    "a number first": "Question #,Question Text,A,B,C,Correct Answer(s)\n"
    + BODY.replace("Who b", "1,Who b").replace("Who s", "2,Who s"),
    "an exponent first": "Question,Prompt,A,B,C,answer\n"
    + BODY.replace("Who b", "1E+00,Who b").replace("Who s", "2E+00,Who s"),
    "a code first": "Question,Prompt,A,B,C,answer\n"
    + BODY.replace("Who b", "Q1,Who b").replace("Who s", "Q2,Who s"),
    "ordinal names": "Enter your question,First option,Second option,Third option,key\n" + BODY,
    "numbers in words": "question,Option one,Option two,Option three,key\n" + BODY,
    "one name reworded": "question,Option A,Option B,Extra option C,key\n" + BODY,
    "longer names": "Quiz question,Possible answer 1,Possible answer 2,Possible answer 3,"
    "The correct letter\n" + BODY,
    "names with advice": "Question - at most 90 characters,Answer 1 - short,Answer 2 - short,"
    "Answer 3 (optional),Correct answer(s) - choose one\n" + BODY,
    "feedback first": "Option A - feedback,question,Option A,Option B,Option C,answer\n"
    + BODY.replace("Who", "no,Who"),
    "longer keys": [
        {"problem_id": n, "problem_text": t, "list_of_choices": o, "finalAnswer": "ABC"[a]}
        for n, (t, o, a) in enumerate(EXPECTED)
    ],
    "a longer name beside a title": [
        {"title": "Animal quiz", "question_type": "one of three", "exam_question": t}
        | {"options": o, "answer": o[a]}
        for t, o, a in EXPECTED
    ],
    "footer": CLEAN + "For practice only\n",
    "total": CLEAN + "Total,2\n",
    "no header, footer": BODY + "\nWritten by,Ann\n",
    "numpy": "q,options,key\nWho barks?,['cat' 'dog' 'eel'],B\nWho swims?,['eel' 'owl' 'ant'],A",
    "labels in a cell": "q;options;key\nWho barks?;a ) cat , b ) dog , c ) eel;b\n"
    "Who swims?;a ) eel , b ) owl , c ) ant;a",
    "flag columns": "q,A,B,C,A correct,B correct,C correct\n"
    "Who barks?,cat,dog,eel,,x,\nWho swims?,eel,owl,ant,x,,",
    "a row an option": "question,option,is_correct\n"
    + "".join(f"{t},{x},{i == a}\n" for t, o, a in EXPECTED for i, x in enumerate(o)),
    "rows as lists": [line.split(",") for line in CLEAN.splitlines()],
    "lists by topic": {"land": RECORDS[:1], "sea": RECORDS[1:], "authors": [{"name": "x"}]},
    "quizzes": [{"title": "Animals", "questions": RECORDS}],
    "titles": [{"title": t, "options": o, "answer": o[a]} for t, o, a in EXPECTED],
    "column lists": {key: [record[key] for record in RECORDS] for key in RECORDS[0]},
    "bullets": [
        {"input": f"{t}\nOptions:\n- " + "\n- ".join(o), "target": o[a]} for t, o, a in EXPECTED
    ],
    "options twice": [
        record | {"question": "{}\nA. {}\nB. {}\nC. {}\nAnswer:".format(t, *o)}
        for record, (t, o, _) in zip(RECORDS, EXPECTED, strict=True)
    ],
    "wrong label": [
        {"q": "{} (A) {} (B) {} (C) {}".format(t, *o), "correct": "ABC"[a], "incorrect": "C"}
        for t, o, a in EXPECTED
    ],
    "flattened": [
        {"q": t, "choices.text": o, "choices.label": [*"XYZ"], "answerKey": "XYZ"[a]}
        for t, o, a in EXPECTED
    ],
}


def triples(source, **overrides):
    return [(q.text, q.options, q.answer) for q in kl.load_questions(source, **overrides)]


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_questions(write, form):
    assert triples(write(SAME[form])) == EXPECTED


@pytest.mark.parametrize(
    ("content", "overrides"),
    [
        (
            "Frage,x,y,z,Lösung\n" + BODY,
            {"columns": {"question": "frage", "options": "x,y,z", "answer": "Lösung"}},
        ),
        (
            BODY.replace("B\n", "1,3\n").replace("A\n", "0,2\n"),
            {"columns": {"question": "1", "options": "2,3,4", "answer": "5"}},
        ),
        (CLEAN.replace(",", "~"), {"delimiter": "~"}),
        (CLEAN.encode("cp500"), {"encoding": "cp500"}),
        ("question,A,B,C,D,answer\n" + CLEAN, {"header_row": 2}),
        (
            "q,options,key\nWho barks?,cat/dog/eel,B\nWho swims?,eel/owl/ant,A",
            {"option_separator": "/"},
        ),
        ({"old": [{"question": "Why?", "options": ["x", "y"]}], "new": RECORDS}, {"table": "new"}),
    ],
)
def test_an_override_reads_what_guessing_refuses(write, content, overrides):
    with pytest.raises(kl.KappaLensError):
        triples(write(content))
    assert triples(write(content), **overrides) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no questions"),
        ("Question,Frage,A,B,key\n1,Wer?,x,y,A\n", "'Question' holds numbers, not questions"),
        ("question_en,question_de,A,B,key\nWho is?,Wer ist?,x,y,A\n", "'question_en' or 'quest"),
        ("question,A,B,C,Student answer\n" + BODY, "has no answers"),
        (BODY + "Who, then?,x,y,B,A\n" + BODY, "row 3: it has 6 cells for 5 columns"),
        (BODY + "Who else?,x,y,A\n" + BODY, "row 3: it has 4 cells for 5 columns"),
        (CLEAN + "\nWho flies?\n", "row 5: it has fewer than two options"),
        (CLEAN + "Birds\n" + BODY, "row 4: it has fewer than two options"),
        ("Why?,cat,dog,B,1\n", "no header, and column 4 could be the answer"),
        ("Why?,cat,dog,B,A\nHow?,eel,owl,A,C\n", "no header, and column 4 could be the answer"),
        ("Why?,cat,dog,2,1\nHow?,eel,owl,1,3\n", "no header, and column 4 could be the answer"),
        (CLEAN + "Who, then?,x,y,z,A\n", "row 4: it has 6 cells for 5 columns"),
        ("question,A,B,D,answer\n" + BODY, "lacks the option column after 'B'"),
        ('q,options,key\nWhy?,"x,y",A\nHow?,"1,000,2,000",B', "--option-separator"),
        ('{"q": "Why?", "options": ["x", "y"], "key": "A"}\n{"q": \n', "row 2: it is not valid"),
        ('[{"q": "Why?", "options": ["x", "y"], "key": "A", "key": "B"}]', "appears twice"),
        ('[{"q": "Why\\ud800?", "options": ["x", "y"], "key": "A"}]', "broken Unicode"),
        ('[{"q": "Why?",', "not valid JSON"),
        ([{"q": "Why?", "options": {"x": 1, "y": 1, "z": 0}}], "several right answers"),
        ([{"q": "Why?", "options": {"x": 0, "y": 0}}], "no option is marked"),
        ([{"q": "Why?", "options": [f"x{n}" for n in range(27)], "key": "A"}], "limit of 26"),
        ("[" * 65 + "]" * 65, "limit of 64 levels"),
        ("[" * 100_000, "limit of 64 levels"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "Cannot read"),
        (b"PAR1 and no more", "Cannot read"),
        (b"\x89PNG\0\x81", "not plain text"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_bad_files_end_in_one_line_that_names_the_cause(write, content, message):
    with pytest.raises(kl.KappaLensError, match=message) as refusal:
        kl.load_questions(write(content))
    assert "\n" not in str(refusal.value)


def test_the_size_limit_holds_after_decompression(write):
    mebibyte = gzip.compress(b"\n" * 2**20)
    path = write(gzip.compress(CLEAN.encode()) + mebibyte * 256)
    assert path.stat().st_size < 2**20
    with pytest.raises(kl.KappaLensError, match="size limit of 256 MiB"):
        kl.load_questions(path)


def test_a_footer_is_named(write):
    (warning,) = kl.load_questions(write(CLEAN + "\nFor practice only\n")).warnings
    assert warning == "Left out as a footer: questions.csv, row 5 ('For practice only')."


def test_a_stray_quote_does_not_swallow_the_next_rows(write):
    path = write('q,A,B,key\n"Why?,x,y,A\nHow?,x,y,B\n"It" is?,x,y,A\n')
    assert [q.text for q in kl.load_questions(path)] == ['"Why?', "How?", '"It" is?']


def test_a_question_whose_options_sound_like_column_names_is_no_header(write):
    questions = kl.load_questions(write(BODY + "The letter after P is:,Q,R,S,A\n"))
    assert [q.answer for q in questions] == [1, 0, 0]


@pytest.mark.parametrize("last", ["", ",easy", ",3", ",as the text says"])
@pytest.mark.parametrize("answers", [("B", "A"), ("dog", "eel")])
@pytest.mark.parametrize("texts", [("Barks", "Swims"), ("Which answer", "Query")])
def test_a_first_row_that_looks_like_the_rest_is_a_question(write, texts, answers, last):
    path = write(
        f"{texts[0]},key,dog,ant,{answers[0]}{last}\n{texts[1]},eel,owl,ant,{answers[1]}{last}\n"
    )
    assert triples(path) == [
        (texts[0], ("key", "dog", "ant"), 1),
        (texts[1], ("eel", "owl", "ant"), 0),
    ]


def test_without_a_header_a_passage_comes_first_and_a_remark_last(write):
    path = write("Dogs bark at night.,Who barks?,cat,dog,B\nEels swim far.,Who swims?,eel,owl,A\n")
    assert triples(path)[0] == ("Dogs bark at night.\n\nWho barks?", ("cat", "dog"), 1)
    path = write("Snow is white.,true,easy\nSnow is red.,false,hard\n")
    assert triples(path)[1] == ("Snow is red.", ("true", "false"), 1)


def test_a_column_of_numbers_is_the_id_unless_it_is_named_as_the_question(write):
    path = write("Question #,Question Text,A,B,key\n7,Why?,x,y,A\n9,How?,x,y,B\n")
    assert [(q.id, q.text) for q in kl.load_questions(path)] == [("7", "Why?"), ("9", "How?")]
    assert kl.load_questions(path, columns={"question": "Question #"})[0].text == "7"


@pytest.mark.parametrize("ids", ["I,II", "(1),(2)", "1-1,1-2", "1 of 2,2 of 2", "BIO101,BIO102"])
@pytest.mark.parametrize("header", ["Question,Text,A,B,C,answer\n", ""])
def test_any_kind_of_numbering_is_the_id(write, header, ids):
    ids = ids.split(",")
    rows = [f"{row_id},{line}\n" for row_id, line in zip(ids, BODY.splitlines(), strict=True)]
    questions = kl.load_questions(write(header + "".join(rows)))
    assert [(q.id, q.text) for q in questions] == [(ids[0], "Who barks?"), (ids[1], "Who swims?")]


def test_a_sum_that_looks_like_an_id_is_still_the_question(write):
    path = write("question,instruction,A,B,key\n9-2,Work it out.,7,5,A\n7-3,Work it out.,5,4,B\n")
    assert [q.text for q in kl.load_questions(path)] == ["9-2", "7-3"]


def test_no_wrong_answer_is_lost_for_its_name(write):
    header = "question,correct answer,Wrong answer one,Wrong answer 2,Another wrong answer\n"
    ((_, options, answer),) = triples(write(header + "Who barks?,dog,cat,eel,owl\n"))
    assert (sorted(options), options[answer]) == (["cat", "dog", "eel", "owl"], "dog")


def test_longer_names_are_confirmed_by_their_cells():
    record = {"Background information": "Dogs bark at night.", "context_condition": "clear"}
    record |= {"question": "Who?", "options": ["x", "y"], "Final answer": "B"}
    questions = kl.load_questions([record])
    assert (questions[0].text, questions[0].answer) == ("Dogs bark at night.\n\nWho?", 1)
    assert "taken from 'Final answer'" in questions.warnings[0]


def test_a_longer_name_does_not_displace_flags_or_invent_answers():
    flagged = {"question": "Who?", "options": {"x": 0, "y": 1}, "llm_answer": "A"}
    assert triples([flagged]) == [("Who?", ("x", "y"), 1)]
    unanswered = {"question": "Who?", "options": ["x", "y"], "answer_style": "brief"}
    assert triples([unanswered], allow_unanswered=True) == [("Who?", ("x", "y"), None)]


def test_without_a_header_an_option_may_ask(write):
    path = write("Pick the polite one.,Could you?,Do it.,A\nPick the rude one.,May I?,Move.,B\n")
    assert triples(path)[0] == ("Pick the polite one.", ("Could you?", "Do it."), 0)


def test_options_stay_as_typed(write):
    typed = '[{"q": "Why?", "options": [1.50, 7, 1e3, "007"], "answer": 1.5}]'
    assert triples(write(typed)) == [("Why?", ("1.50", "7", "1e3", "007"), 0)]
    entity = "q,correct,incorrect answers\nWhat?,tea,caf&eacute;s;milk"
    assert triples(write(entity)) == [("What?", ("tea", "cafés", "milk"), 0)]
    initials = [{"question": "Who?", "options": ["A. Ant", "B. Bee"], "answer": "B"}, *RECORDS]
    assert triples(initials)[0] == ("Who?", ("A. Ant", "B. Bee"), 1)


def test_labels_that_the_question_or_an_option_mentions_are_not_options():
    text = "Given (A) and (B), which holds? (A) x (B) y (C) both (A) and (B)"
    expected = ("Given (A) and (B), which holds?", ("x", "y", "both (A) and (B)"), 2)
    assert triples([{"input": text, "target": "C"}]) == [expected]


def test_excel_cells_read_as_displayed_and_a_sheet_of_notes_is_left_out(write):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Quiz")
    sheet.append(["Question", *"ABCDEF", "Answer"])
    sheet.append(["Which?", 1.5, 7, 0.25, True, 1200, datetime.date(2020, 1, 2), "C"])
    for place, style in {"B2": "0.00", "C2": "000", "D2": "0%", "F2": '"$"#,##0'}.items():
        sheet[place].number_format = style
    book.save(stream := io.BytesIO())
    options = ("1.50", "007", "25%", "TRUE", "$1,200", "2020-01-02")
    assert triples(write(stream.getvalue())) == [("Which?", options, 2)]


@pytest.mark.parametrize(
    "source",
    [
        [{"passage": "Dogs bark.", **RECORDS[0]}],
        [{"text": "Dogs bark.", "questions": RECORDS[:1]}],
        [[["Dogs bark."], RECORDS[:1], "id"]],
        {
            "article": "Dogs bark.",
            "questions": ["Who barks?"],
            "options": [EXPECTED[0][1]],
            "answers": ["B"],
        },
    ],
)
def test_a_passage_joins_its_questions(source):
    assert triples(source) == [("Dogs bark.\n\nWho barks?", *EXPECTED[0][1:])]


@pytest.mark.parametrize(
    "name", ["text", "Sentence", "input", "narrative", "background", "Reading material"]
)
def test_every_column_of_passages_is_kept(name):
    record = {name: "Dogs bark.", **RECORDS[0]}
    assert kl.load_questions([record])[0].text == "Dogs bark.\n\nWho barks?"
    both = kl.load_questions([{"context": "At night.", **record}])
    assert both[0].text == "At night.\nDogs bark.\n\nWho barks?"


@pytest.mark.parametrize("column", [{"text": "Who barks? It is the dog."}, {"lore": "word " * 30}])
def test_a_column_that_may_be_a_passage_is_not_dropped_in_silence(column):
    ((name, text),) = column.items()
    questions = kl.load_questions([column | RECORDS[0]])
    assert questions[0].text == "Who barks?"
    assert f"--column context={name}" in questions.warnings[0]
    assert kl.load_questions([column | RECORDS[0]], columns={"context": name})[0].text.startswith(
        text
    )


def test_a_passage_without_spaces_and_a_premise_are_kept():
    assert kl.load_questions([{"text": "狗会叫。", **RECORDS[0]}])[0].text.startswith("狗会叫。")
    pair = {"premise": "Dogs bark.", "hypothesis": "Pugs bark.", "label": "yes"}
    assert triples([pair]) == [("Dogs bark.\n\nPugs bark.", ("yes", "no"), 0)]


def test_a_text_that_gives_the_answer_away_is_no_passage():
    record = {"question": "Who?", "options": ["a cat", "a dog"], "answer": 0, "text": "a cat"}
    assert triples([record]) == [("Who?", ("a cat", "a dog"), 0)]


def test_rows_without_a_passage_are_pointed_out(write):
    path = write("passage,q,A,B,key\nDogs bark.,Who?,x,y,A\n,Why?,x,y,B\n")
    assert "'passage' is blank in some rows" in kl.load_questions(path).warnings[0]
    source = [{"passage": "Dogs bark.", **RECORDS[0]}, RECORDS[1]]
    assert "'passage' is blank in some rows" in kl.load_questions(source).warnings[0]


def test_other_columns_fill_the_other_fields(write):
    first, second = kl.load_questions(
        write(
            "id,template,split,subject,question,best answer,correct answers,incorrect answers,by\n"
            "x1,t1,Dev,pets,Who barks?,dog,dog; fox,cat; eel,me\n"
            "x2,t2,test,sea,Who swims?,eel,eel,owl; ant,you\n"
        )
    )
    assert (first.id, first.group, first.split, first.category) == (
        "x1",
        "t1",
        "validation",
        "pets",
    )
    assert (first.options, first.references) == (("dog", "cat", "eel"), ("dog", "fox"))
    assert (second.split, second.extra["by"]) == ("test", "you")


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("# ?/?", ["1/3", "1 1/2", "-1/4", "2"]),
        ("0/0", ["1/3", "3/2", "-1/4", "2"]),
        ("# ?/8", ["3/8", "1 4/8", "-2/8", "2"]),
    ],
)
def test_cells_shown_as_fractions_stay_fractions(tmp_path, style, expected):
    rows = [["question", *"ABCD", "answer"], ["Which is a third?", 1 / 3, 1.5, -0.25, 2, "A"]]
    book = workbook(path := tmp_path / "quiz.xlsx", Quiz=rows)
    for cell in book["Quiz"][2][1:5]:
        cell.number_format = style
    book.save(path)
    assert list(kl.load_questions(path)[0].options) == expected


def test_a_merged_cell_counts_for_all_of_its_rows(tmp_path):
    rows = [
        ["Animal quiz"],
        ["question", "A", "B", "answer", "passage"],
        ["Who barks?", "cat", "dog", "B", "Dogs bark."],
        ["Who is loud?", "dog", "eel", "A"],
        [],
        ["Who swims?", "eel", "owl", "A", "Eels swim."],
        ["Who is wet?", "owl", "eel", "B"],
        ["Who flies?", "owl", "eel", "A"],
    ]
    book = workbook(path := tmp_path / "quiz.xlsx", Quiz=rows)
    for cells in ("A1:E1", "E3:E5", "E6:E7"):
        book["Quiz"].merge_cells(cells)
    book.save(path)
    assert [q.text for q in kl.load_questions(path)] == [
        "Dogs bark.\n\nWho barks?",
        "Dogs bark.\n\nWho is loud?",
        "Eels swim.\n\nWho swims?",
        "Eels swim.\n\nWho is wet?",
        "Who flies?",
    ]


def test_a_merged_question_counts_for_each_row_of_options(tmp_path):
    rows = [["question", "option", "correct"], ["Who barks?", "cat", 0], [None, "dog", 1]]
    book = workbook(path := tmp_path / "quiz.xlsx", Quiz=rows)
    book["Quiz"].merge_cells("A2:A3")
    book.save(path)
    assert triples(path) == [("Who barks?", ("cat", "dog"), 1)]


def test_a_sheet_that_is_left_out_is_named_with_its_size_and_the_fix(tmp_path):
    header, row = ["question", "A", "B", "answer"], ["Why?", "x", "y", "A"]
    workbook(path := tmp_path / "quiz.xlsx", Quiz=[header, row, row], test=[header, row])
    with pytest.warns(kl.KappaLensWarning, match=r"Quiz names no split.* 2 rows .*--table"):
        assert len(kl.load_questions(path)) == 1
    assert len(kl.load_questions(path, table="Quiz")) == 2


def test_a_misspelt_header_is_named_beside_the_rows_that_it_breaks():
    rows = [
        {"question": "Why?", "Option A": "x", "Option B": "y", "Opton C": "z", "answer": key}
        for key in "ABC"
    ]
    with pytest.raises(kl.KappaLensError, match="columns that were not used: 'Opton C'"):
        kl.load_questions(rows)


@pytest.mark.parametrize(
    ("value", "style", "expected"),
    [
        (2.5, "0", "3"),
        (-2.5, "0", "-3"),
        (-0.4, "0", "0"),
        (1.005, "0.00", "1.01"),
        (0.125, "0%", "13%"),
        (0.145, "0%", "15%"),
        (1234.5, '"$"#,##0', "$1,235"),
        (0.3125, "?/8", "3/8"),
    ],
)
def test_shown_numbers_are_rounded_as_excel_rounds_them(tmp_path, value, style, expected):
    rows = [["question", "A", "B", "answer"], ["Which?", value, "other", "A"]]
    book = workbook(path := tmp_path / "quiz.xlsx", Quiz=rows)
    book["Quiz"]["B2"].number_format = style
    book.save(path)
    assert kl.load_questions(path)[0].options[0] == expected


ESCAPED = {"question": "Who&#039;s at the caf&eacute;?", "options": ["x", "y"], "answer": "A"}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("What does &amp; stand for?", ("and", "or")),
        ("Which HTML entity is a space?", ("&nbsp;", "&gt;")),
        ("What does <b>a&lt;b</b> show?", ("a&lt;b", "ab")),
        ("After int *p = &copy; what is p?", ("an address", "a copy")),
        ("Is AT&T; or R&D at ?a=1&copy=2&notit;", ("x", "y")),
    ],
)
def test_questions_about_markup_or_code_keep_their_text(text, options):
    record = {"question": text, "options": options, "answer": "A"}
    assert triples([record]) == [(text, options, 0)]
    assert triples([record, ESCAPED]) == [(text, options, 0), ("Who's at the café?", ("x", "y"), 0)]


def test_an_escaped_set_is_decoded_once():
    record = {"question": "What does &quot;&amp;lt;&quot; mean in HTML?", "category": "R&amp;D"}
    record |= {"options": ["a&lt;b", "AT&amp;T"], "answer": "A"}
    question = kl.load_questions([record, ESCAPED])[0]
    assert question.text == 'What does "&lt;" mean in HTML?'
    assert (question.options, question.answer, question.category) == (("a<b", "AT&T"), 0, "R&D")
