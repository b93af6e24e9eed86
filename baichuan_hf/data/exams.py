"""Multiple-choice exams in the layouts of C-Eval, CMMLU and MMLU, and their usual prompts."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..model.files import read_json
from .examples import Fields, as_text
from .files import bad_records, describe
from .records import read_records

LETTERS = "ABCD"
COLUMNS = ("question", "a", "b", "c", "d", "answer")  # MMLU's files have no header
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
# C-Eval's test answers are secret, so its validation set comes first. MMLU has both.
SPLITS = ("test", "val", "validation")
SPLIT_IN_NAME = re.compile(r"(?:^|[_-])(dev|val|validation|test)(?:-\d+-of-\d+)?$", re.IGNORECASE)


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int


class Subject(NamedTuple):
    title: str
    questions: list[Question]
    examples: list[Question]

    @property
    def is_chinese(self) -> bool:
        chinese = sum(bool(re.search("[\u4e00-\u9fff]", each.text)) for each in self.questions)
        return 2 * chinese > len(self.questions)

    def prompt(self, question: Question, shots: int, is_chinese: bool) -> tuple[str, list[str]]:
        """The text, and how it goes on for each answer. These are the publisher's prompts."""
        if is_chinese:
            head = f"以下是中国关于{self.title}考试的单项选择题，请选出其中的正确答案。\n\n"
            cue, space, gap = "答案：", "", "\n"
        else:
            head = "The following are multiple choice questions (with answers) about "
            head += f"{self.title}.\n\n"
            cue, space, gap = "Answer:", " ", "\n\n"

        def asked(each: Question) -> str:
            choices = (
                f"{letter}. {text}" for letter, text in zip(LETTERS, each.choices, strict=True)
            )
            return "\n".join((each.text, *choices, cue))

        solved = [
            asked(each) + space + LETTERS[each.answer] + gap for each in self.examples[:shots]
        ]
        return "".join((head, *solved, asked(question))), [space + letter for letter in LETTERS]


def question_in(fields: Fields) -> Question:
    if "choices" not in fields:
        choices = [fields.text(letter.lower()) for letter in LETTERS]
    elif isinstance(given := fields.structure("choices"), list) and len(given) == len(LETTERS):
        choices = [as_text(choice, "choices") for choice in given]
    else:
        raise ValueError('"choices" is not a list of four.')
    answer = fields.text("answer", "").strip().upper()
    # Where the choices are a list, the answer is an index into it.
    answers = [*LETTERS, *("0123" if "choices" in fields else "")]
    if answer not in answers:
        raise ValueError(f'"answer" is {answer!r}, and not one of {", ".join(answers)}.')
    return Question(fields.text("question").strip(), choices, answers.index(answer) % len(LETTERS))


def is_exam(path: Path, encoding: str | None) -> bool:
    if path.is_dir():
        return True
    with suppress(ValueError):
        fields = Fields(next(read_records(path, encoding, COLUMNS, COLUMNS)).value)
        has_choices = "choices" in fields or all(letter.lower() in fields for letter in LETTERS)
        # Any table of six columns reads as MMLU's. Only an exam has a letter in the last.
        is_lettered = fields.text("answer", "A").strip().upper() in (*LETTERS, *"0123", "")
        return "question" in fields and has_choices and is_lettered
    return False


def split_and_subject(path: Path) -> tuple[str | None, str]:
    """From `val/law_val.csv`, `test/law.csv` or `law/test-00000-of-00001.parquet`."""
    if named := SPLIT_IN_NAME.search(path.stem):
        return named[1].lower(), path.stem[: named.start()] or path.parent.name
    folder = path.parent.name.lower()
    return folder if folder in ("dev", *SPLITS) else None, path.stem


def questions_in(
    path: Path, encoding: str | None, skips_bad: bool, notes: list[str]
) -> dict[str, list[Question]]:
    """By subject, which a record may name for itself."""
    found, problems = defaultdict(list), []
    for record in read_records(path, encoding, COLUMNS, COLUMNS):
        try:
            question = question_in(fields := Fields(record.value))
            found[fields.text("subject", "") or split_and_subject(path)[1]].append(question)
        except ValueError as error:
            problems.append(describe(record, error))
    if problems and not skips_bad:
        raise ValueError(f"{bad_records(path, problems)}\nMend them, or give --skip-bad-records.")
    notes += [f"{bad_records(path, problems)}\nThose are skipped."] * bool(problems)
    return found


def has_answers(path: Path, encoding: str | None) -> bool:
    with suppress(ValueError):
        first = next(read_records(path, encoding, COLUMNS[:-1], COLUMNS))
        return bool(Fields(first.value).text("answer", ""))
    return True  # reading it will say what is wrong


class Exam:
    """`path` is a file, a folder of files, or a folder of splits."""

    def __init__(
        self, path: Path, dev: Path | None, shots: int, encoding: str | None, skips_bad: bool
    ) -> None:
        path, self.notes = path.absolute(), []
        files = data_files(path)
        for split in SPLITS:
            own = [file for file in files if split_and_subject(file)[0] == split]
            if path.is_dir() and own and has_answers(own[0], encoding):
                files = own
                self.notes.append(f"Scoring the {split} set.")
                break
        if not files:
            raise ValueError(f"{path} holds no file of questions.")
        devs = (data_files(dev) if dev else development_files(path)) if shots else []
        self.files = [*files, *devs]
        questions, examples = (self.read(group, encoding, skips_bad) for group in (files, devs))
        if dev and dev.is_file() and len(examples) == 1:
            examples = dict.fromkeys(questions, *examples.values())
        titles = subject_titles(path)
        self.subjects = {
            name: Subject(titles.get(name, name.replace("_", " ")), own, examples.get(name, []))
            for name, own in questions.items()
        }
        for name, subject in self.subjects.items():
            if len(subject.examples) < shots:
                raise ValueError(
                    f"--shots {shots} needs as many solved examples for {name}, and the development"
                    f" set has {len(subject.examples)}. Name that set with --dev."
                )

    def read(
        self, files: list[Path], encoding: str | None, skips_bad: bool
    ) -> dict[str, list[Question]]:
        found: dict[str, list[Question]] = defaultdict(list)
        for file in files:
            for name, questions in questions_in(file, encoding, skips_bad, self.notes).items():
                found[name] += questions
        return found


def data_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else []
    files = sorted([*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")])
    return [f for f in files if f.suffix.lower() in SUFFIXES and f.name != "subject_mapping.json"]


def development_files(path: Path) -> list[Path]:
    """They lie in the exam's own folder, or in a folder `dev` beside that."""
    folder = path if path.is_dir() else path.parent
    files = dict.fromkeys([*data_files(folder), *data_files(folder.parent / "dev")])
    return [file for file in files if split_and_subject(file)[0] == "dev"]


def subject_titles(path: Path) -> dict[str, str]:
    """C-Eval's subject_mapping.json lists each subject's English and Chinese names."""
    files = (folder / "subject_mapping.json" for folder in (path, *path.parents[:2]))
    file = next((file for file in files if file.is_file()), None)
    return {} if file is None else {name: names[1] for name, names in read_json(file).items()}
