"""`baichuan-hf generate`."""

import copy
import itertools
import json
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from accelerate.utils import get_cpu_distributed_information
from filelock import FileLock, Timeout
from jinja2 import TemplateError

from ..data.answers import AnswerFile, as_line, whole_lines
from ..data.examples import KNOWN_KEYS, Fields, prompt_in
from ..data.files import bad_records, describe
from ..data.records import Record, read_records
from ..generation.jobs import Completion, Update, Wishes, one_sequence
from ..generation.scheduler import Scheduler
from ..model.chat import answer_budget, check_ids, end_ids
from ..model.files import read_json
from ..training.receipts import digest
from ..weights.location import check_apart
from .console import progress, report
from .models import Checkpoint, sampling_settings

ADDED_KEYS = ("response", "finish_reason", "error")
# These change how fast the answers come, but not the answers.
FREE_OPTIONS = ("data", "out", "device", "max_batch", "cache_memory")


def records(options: Namespace) -> Iterator[Record]:
    return read_records(options.data, options.encoding, KNOWN_KEYS)


def own_fields(record: Record) -> dict:
    """A record's own `response` is kept under another name."""
    fields = dict(record.value) if isinstance(record.value, dict) else {}
    for key in fields.keys() & ADDED_KEYS:
        names = (f"{'original_' * count}{key}" for count in itertools.count(1))
        fields[next(name for name in names if name not in fields)] = fields.pop(key)
    return fields


def count_records(options: Namespace) -> int:
    """Reads all of DATA, and checks that the lines in OUT answer its first records."""
    problems, renamed, lines, has_prompt = [], set(), whole_lines(options.out), False
    for record in records(options):
        if not isinstance(record.value, dict):
            problems.append(describe(record, ValueError("expected an object.")))
            continue
        renamed |= record.value.keys() & ADDED_KEYS
        has_prompt |= any(key.strip().lower() in KNOWN_KEYS for key in record.value)
        if (line := next(lines, None)) is not None and not answers(line, record):
            raise OSError(
                f"{options.out} holds something else, at line {record.number}. Choose a new file."
            )
    if problems:
        raise ValueError(bad_records(options.data, problems))
    if not has_prompt:
        raise ValueError(f'No record of {options.data} has a "prompt" or "messages".')
    if next(lines, None) is not None or not ends_as_ours(options.out):
        raise OSError(f"{options.out} holds something else. Choose a new file.")
    report(*(f'The records\' own "{key}" is kept as "original_{key}".' for key in sorted(renamed)))
    return record.number


def answers(line: bytes, record: Record) -> bool:
    try:
        fields = json.loads(line)
        own = {key: value for key, value in fields.items() if key not in ADDED_KEYS}
        return "finish_reason" in fields and own == json.loads(as_line(own_fields(record)))
    except (ValueError, AttributeError):
        return False


def ends_as_ours(out: Path) -> bool:
    """Only a run that was killed may leave a last line with no end."""
    is_whole = not out.exists() or out.stat().st_size == sum(map(len, whole_lines(out)))
    return (
        is_whole or AnswerFile(out, 0).folder.exists() or next(whole_lines(out), None) is not None
    )


class Answerer:
    """Turns records into jobs, whose results go to the file."""

    def __init__(self, options: Namespace, checkpoint: Checkpoint, file: AnswerFile) -> None:
        self.options, self.file, self.prompter = options, file, checkpoint.prompter
        self.model, self.tokenizer = checkpoint.load(), checkpoint.tokenizer
        self.settings = one_sequence(self.model, sampling_settings(options))
        self.schema = options.json_schema and read_json(options.json_schema)
        if self.schema is not None:
            from ..generation.grammar import SchemaProcessor, Vocabulary

            vocabulary = Vocabulary(
                self.tokenizer, self.model.config.vocab_size, end_ids(self.settings)
            )
            self.constraint = lambda: SchemaProcessor(vocabulary, self.schema)
            self.constraint()  # an unsupported schema stops the run

    def prompt(self, record: Record) -> list[int]:
        fields, system = Fields(record.value), self.options.system
        if self.options.raw:
            ids = self.prompter.encode(fields.text("prompt"), add_special_tokens=True)
        else:
            messages = prompt_in(fields)
            if not any(message["content"].strip() for message in messages):
                raise ValueError("its prompt is empty.")
            if system and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            ids = self.prompter.prompt(messages)
        check_ids(ids, self.model.config.vocab_size)
        if not 0 < len(ids) < (context := self.model.config.context_length):
            raise ValueError(f"its prompt has {len(ids)} tokens, and the context holds {context}.")
        return ids

    def jobs(self, todo: Iterator[Record]) -> Iterator[Completion]:
        for record in todo:
            try:
                yield self.job(record, self.prompt(record))
            except (ValueError, TemplateError) as error:
                self.write(record, None, "error", error=f"Record {record.number}: {error}")

    def job(self, record: Record, prompt: list[int]) -> Completion:
        context, settings, texts = self.model.config.context_length, copy.copy(self.settings), []
        settings.max_new_tokens = min(answer_budget(settings, context), context - len(prompt))
        seed = None if self.options.seed is None else self.options.seed + record.number - 1
        processors: list = [] if self.schema is None else [self.constraint()]

        def note(update: Update) -> None:
            texts.append(update.text)
            if job.error is not None:
                raise RuntimeError(f"Record {record.number} failed: {job.error}")
            if update.reason is not None:
                self.write(record, "".join(texts), update.reason)

        wishes = Wishes(processors, seed=seed, continues_text=self.options.raw)
        job = Completion(self.model, self.tokenizer, prompt, settings, wishes, note)
        return job

    def write(self, record: Record, response: str | None, reason: str, **error: str) -> None:
        added = {"response": response, "finish_reason": reason, **error}
        self.file.add(record.number - 1, own_fields(record) | added)


def answer_share(options: Namespace, checkpoint: Checkpoint, file: AnswerFile, total: int) -> None:
    """This process's records. The first process also writes the output, until it is whole."""
    world = get_cpu_distributed_information()
    own = {index for index in range(world.rank, total, world.world_size) if index not in file}
    with progress("Generating", "record", total=total, initial=file.written) as bar:

        def copy_to_output() -> None:
            if world.rank == 0:
                file.copy_to_output()
                bar.update(file.written + len(file.waiting) - bar.n)

        if own:
            answerer = Answerer(options, checkpoint, file)
            scheduler = Scheduler(answerer.model, options.max_batch, options.cache_memory)
            todo = (record for record in records(options) if record.number - 1 in own)
            for _ in scheduler.run(answerer.jobs(todo)):
                copy_to_output()
        copy_to_output()
        while world.rank == 0 and file.written < total:
            time.sleep(0.2)
            copy_to_output()


def run(options: Namespace) -> None:
    if options.raw and (options.system or options.chat_template):
        raise ValueError("--raw uses no chat format, so it takes no --system or --chat-template.")
    sampling_settings(options)
    rank, out = get_cpu_distributed_information().rank, options.out
    check_apart([options.data, options.json_schema, options.chat_template], out)
    total, checkpoint = count_records(options), Checkpoint(options)
    check_apart(checkpoint.location.files(), out)
    this_run = {name: value for name, value in vars(options).items() if name not in FREE_OPTIONS}
    this_run |= {
        name: digest([value]) for name, value in this_run.items() if isinstance(value, Path)
    }
    this_run["data"], file = digest([options.data]), AnswerFile(out, rank)
    if file.written == total:
        file.finish()
        return report(f"{out} answers all {total} records already. Nothing was changed.")
    file.check_same_run(this_run)
    if not options.raw:
        checkpoint.report_unnamed_markers()
    try:
        with FileLock(file.folder / f"lock-{rank}", timeout=0):
            file.begin(this_run, is_first=rank == 0)
            report(f"Continuing after {file.written} records." if file.written else None)
            answer_share(options, checkpoint, file, total)
    except Timeout:
        raise OSError(f"Another run is writing {out}.") from None
    if rank == 0:
        file.finish()
        errors = sum("error" in json.loads(line) for line in whole_lines(out))
        report(f"Wrote {out}" + f'; {errors} of {total} records have an "error"' * bool(errors))
