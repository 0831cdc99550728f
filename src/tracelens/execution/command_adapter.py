"""An adapter for an agent in any language: a program with JSON on its standard input and output."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracelens.core.provenance import file_hash
from tracelens.core.serialization import format_as_text
from tracelens.core.task import Task
from tracelens.core.transcript import StepType, Transcript, TranscriptStep
from tracelens.core.trial import InfraError, ServerError
from tracelens.execution.adapters import AgentAdapter, ProgramError, get_output_field
from tracelens.execution.child_process import MAX_STDOUT_BYTES, ProcessResult, run_process
from tracelens.execution.otlp_receiver import OtlpReceiver
from tracelens.execution.span_capture import current_trial_spans
from tracelens.support.errors import InputError
from tracelens.support.formatting import truncate_text
from tracelens.support.json_reader import parse_strict_json
from tracelens.support.key_patterns import redact_credentials
from tracelens.support.redaction import register_environment_secrets

INFRA_ERROR_EXIT_CODE = 75
"""`EX_TEMPFAIL` of sysexits.h."""

_SIGKILL_EXIT_CODE = -9
_MAX_STDERR_CHARACTERS = 4000
_MAX_EXCERPT_CHARACTERS = 200
_SHELL_OPERATORS = frozenset({"|", "||", "&&", ";", ">", ">>", "<", "2>&1"})
_SCRIPT_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".py", ".rb", ".php", ".sh")
_ERROR_LINE = re.compile(r"[\w.]*(Error|Exception)\b|panic:|error:")
_BLOCK_START_BY_END = {b"}": b"{", b"]": b"["}


class _ProgramInfraError(ProgramError, InfraError):
    pass


class CommandAdapter(AgentAdapter):
    """Runs `command` in `cwd` for each trial or turn, with the task's input on its standard input.

    The output is the last JSON value on its standard output, or that value's dotted path `output_field`. The
    OpenTelemetry spans that it exports become steps.
    """

    def __init__(self, command: str | list[str], output_field: str | None = None, cwd: Path = Path()) -> None:
        """Raise `InputError` if the program, or the script that it is to run, does not exist."""
        self.cwd = Path(cwd).absolute()
        self._argv = _split_command(command) if isinstance(command, str) else list(command)
        self._output_field = output_field
        self._receiver = OtlpReceiver()
        _validate_command(self._argv, self.cwd)

    def hash_argument_files(self) -> list[str]:
        """Return the hash of each file that the command names, so that a checkpoint detects an edited script."""
        paths = [self.cwd / argument for argument in self._argv if not Path(argument).is_absolute()]
        return [digest for path in paths if path.is_file() and (digest := file_hash(path))]

    async def run(self, task: Task) -> Transcript:
        transcript = self.start_transcript(task)
        transcript.relies_on_spans = True
        stdin = f"{format_as_text(task.input_data)}\n".encode()
        async with self._receiver.open_endpoint() as telemetry:
            try:
                result = await run_process(self._argv, stdin, self.cwd, telemetry.build_environment())
            except OSError as error:
                raise InfraError(f"Cannot start {self._argv[0]}: {error}") from None
            finally:
                trial_spans = current_trial_spans.get()
                if trial_spans is not None:
                    trial_spans += telemetry.list_spans()
        transcript.final_output = self._read_output(result)
        if telemetry.error_message:  # a missing span could hide a forbidden call
            raise ServerError(f"An OTLP export of {self._argv[0]} was rejected: {telemetry.error_message}")
        transcript.add_step(TranscriptStep(step_type=StepType.AGENT_OUTPUT, content=transcript.final_output))
        return transcript

    async def after_run(self) -> None:
        await self._receiver.close()

    def _read_output(self, result: ProcessResult) -> Any:
        """Return the output, or raise `ProgramError` with the end of the standard error."""
        if result.stdout is None:
            message = f"wrote more than {MAX_STDOUT_BYTES // 2**20} MiB to its standard output"
        elif result.exit_code:
            message = _describe_exit(result)
        else:
            try:
                return parse_program_output(result.stdout, self._output_field)
            except ValueError as error:
                message = str(error)
        is_infra_error = result.stdout is not None and result.exit_code in (INFRA_ERROR_EXIT_CODE, _SIGKILL_EXIT_CODE)
        error_class = _ProgramInfraError if is_infra_error else ProgramError
        stderr = _decode_redacted(result.stderr_tail)[-_MAX_STDERR_CHARACTERS:]
        raise error_class(f"{self._argv[0]} {message}", stderr)


def _split_command(command: str) -> list[str]:
    try:
        argv = shlex.split(command, posix=os.name != "nt")
    except ValueError as error:
        raise InputError(f"The command {command!r} cannot be split into arguments: {error}.") from None
    if operators := sorted(_SHELL_OPERATORS.intersection(argv)):
        raise InputError(f"The command runs without a shell, so {operators[0]} has no effect. Use [sh, -c, SCRIPT].")
    return argv


def _validate_command(argv: Sequence[str], cwd: Path) -> None:
    if not argv or any("\0" in argument for argument in argv):
        raise InputError("The command must be a program and its arguments, as in [node, agent.js].")
    if not cwd.is_dir():
        raise InputError(f"The command's working directory {cwd} is not a directory.")
    program = argv[0]
    if Path(program).name != program:
        if not shutil.which(cwd / program):
            raise InputError(f"The command's program {cwd / program} is missing or is not executable.")
    elif not shutil.which(program):
        hint = f"Write ./{program} for the file in {cwd}." if (cwd / program).is_file() else "Install it."
        raise InputError(f"The command's program {program!r} is not on PATH. {hint}")
    # The interpreter would report this in every trial, as a failure of the agent.
    script = argv[1] if len(argv) > 1 else ""
    if script.endswith(_SCRIPT_SUFFIXES) and not script.startswith("-") and not (cwd / script).exists():
        raise InputError(f"The command's script {script} does not exist in {cwd}.")


def _describe_exit(result: ProcessResult) -> str:
    if result.exit_code == _SIGKILL_EXIT_CODE:
        return "was killed from outside, perhaps for lack of memory"
    code = result.exit_code
    message = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
    lines = _decode_redacted(result.stderr_tail).splitlines()
    # Node.js and Java print the stack after the error's message.
    lines = [line for line in lines if _ERROR_LINE.match(line)] or lines
    return f"{message}: {truncate_text(lines[-1].strip(), _MAX_EXCERPT_CHARACTERS)}" if lines else message


def _decode_redacted(data: bytes) -> str:
    """The program may have loaded keys that are not in this process's environment, so their patterns are redacted."""
    register_environment_secrets()
    return redact_credentials(data).decode(errors="replace").strip()


def parse_program_output(stdout: bytes, output_field: str | None) -> Any:
    """Return the last JSON value in `stdout` that has `output_field`. Raise `ValueError` if there is none."""
    stdout = stdout.removeprefix(b"\xef\xbb\xbf").strip()
    for value in _iterate_json_values_reversed(stdout):
        with suppress(LookupError):
            return get_output_field(value, output_field)
    expected = f"JSON value with the field {output_field!r}" if output_field else "JSON value"
    actual = f"it ends with {_format_excerpt(stdout)!r}" if stdout else "it is empty"
    raise ValueError(f"wrote no {expected} to its standard output: {actual}")


def _iterate_json_values_reversed(stdout: bytes) -> Iterator[Any]:
    """Yield each JSON value that fills a line, or an indented block of lines. All other lines are logs."""
    lines = [line.rstrip() for line in stdout.split(b"\n")]
    while lines:
        text = lines.pop()
        if text in _BLOCK_START_BY_END:
            text = _pop_block(lines, text)
        elif text[:1].isspace():
            continue
        try:
            yield parse_strict_json(text)
        except ValueError as error:
            # An earlier log line must not be graded in place of an output that was cut short.
            if text.startswith((b'{"', b'["', b"[{")) or text in _BLOCK_START_BY_END.values():
                raise ValueError(f"wrote invalid JSON ({error}): {_format_excerpt(text)!r}") from None


def _pop_block(lines: list[bytes], end_line: bytes) -> bytes:
    """Remove the lines of the pretty-printed value that `end_line` closes from `lines`, and return the value's text."""
    block = [end_line]
    while lines and lines[-1][:1].isspace():
        block.append(lines.pop())
    if lines and lines[-1].startswith(_BLOCK_START_BY_END[end_line]) and lines[-1].endswith((b"{", b"[", b",")):
        block.append(lines.pop())
    return b"\n".join(reversed(block))


def _format_excerpt(data: bytes) -> str:
    return _decode_redacted(data)[-_MAX_EXCERPT_CHARACTERS:]
