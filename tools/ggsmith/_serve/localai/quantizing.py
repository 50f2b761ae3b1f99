"""Quantization jobs. Each runs the `ggsmith` command, so that it can be stopped, and gives its memory back."""

import asyncio
import contextlib
import os
import re
import secrets
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from ..._errors import Error, naming_files
from ..errors import ApiError
from .protocol import Message, mapping_of, messages

MOST_UNFINISHED, MOST_REMEMBERED = 32, 256
_ENDS = ("completed", "failed", "stopped")
PROGRESS_LINE = re.compile(r".+: (\d+)%(?:, .+ left)?")
_LONGEST_LINE = 1 << 20


def _command_of(request: Message, extras: dict[str, str]) -> tuple[list[str], Path]:
    """The command's words, and the file that it writes."""
    type_name = request.quantization_type.lower().replace("fp16", "f16") or "q4_k_m"
    if not re.fullmatch(r"[a-z0-9_]{1,20}", type_name):
        raise Error(f"{request.quantization_type!r:.40} is not a type. Give one such as q4_k_m.")
    if not (request.model and request.output_dir):
        raise Error("a job needs a model and an output_dir. Give both.")
    if unknown := extras.keys() - {"hf_token", "revision"}:
        raise Error(f"the extra option {min(unknown)!r:.40} is not supported. Give only hf_token and revision.")
    output = Path(request.output_dir, f"model-{type_name}.gguf").absolute()
    if request.model.endswith(".gguf"):
        return ["quantize", "--", request.model, str(output), type_name], output
    revision = [f"--revision={extras['revision']}"] if extras.get("revision") else []
    return ["convert", f"--type={type_name}", f"--output={output}", *revision, "--", request.model], output


class _Job:
    def __init__(self, job_id: str) -> None:
        self.latest = messages.QuantizationProgressUpdate(job_id=job_id, status="queued")
        self.changed = asyncio.Event()  # a new one follows each change
        self.task: asyncio.Task[None]

    @property
    def is_over(self) -> bool:
        return self.latest.status in _ENDS

    def report(self, status: str, message: str, percent: int = 0, **more: object) -> None:
        self.latest = messages.QuantizationProgressUpdate(
            job_id=self.latest.job_id,
            status=status,
            message=message,
            progress_percent=max(percent, self.latest.progress_percent),
            **more,
        )
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()

    async def run(self, words: list[str], output: Path, environment: dict[str, str]) -> None:
        status = "quantizing" if words[0] == "quantize" else "converting"
        self.report(status if os.path.lexists(words[-1]) or words[0] == "quantize" else "downloading", "started")
        with naming_files():
            output.parent.mkdir(parents=True, exist_ok=True)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "ggsmith", *words),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.PIPE,
                env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | environment,
                limit=_LONGEST_LINE,
            )
        assert process.stderr
        line, warnings = "", []
        try:
            async for raw in process.stderr:
                line = raw.decode(errors="replace").strip()
                if progress := PROGRESS_LINE.fullmatch(line):
                    self.report(status, line, min(int(progress[1]), 99))
                elif line.startswith("warning: "):
                    warnings.append(line)
            await process.wait()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()  # it removes what it has written
            await process.communicate()
            if process.returncode:
                raise
        if process.returncode:
            cause = (
                line.removeprefix("error: ") if process.returncode > 0 else f"signal {-process.returncode} ended it."
            )
            raise Error(cause)
        with naming_files():
            size = [{"key": "file_size_mb", "value": output.stat().st_size / 2**20}]
        self.report("completed", "\n".join([line, *warnings]), 100, output_file=str(output), extra_metrics=size)


class Quantizer:
    """One job runs at a time, since each takes all cores."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._turn = asyncio.Lock()

    @property
    def is_busy(self) -> bool:
        return self._turn.locked()

    def _find(self, job_id: str) -> _Job:
        if job_id not in self._jobs:
            raise ApiError(f"there is no job {job_id!r:.100}. Give the id that StartQuantization returned.", 404)
        return self._jobs[job_id]

    def start(self, request: Message) -> str:
        job_id, extras = request.job_id or secrets.token_hex(12), mapping_of(request.extra_options)
        if job_id in self._jobs:
            raise Error(f"the job {job_id!r:.100} already exists. Give another id.")
        finished = [name for name, job in self._jobs.items() if job.is_over]
        if len(self._jobs) - len(finished) >= MOST_UNFINISHED:
            raise Error(f"{MOST_UNFINISHED} jobs are unfinished, which is the limit. Try again later.")
        words, output = _command_of(request, extras)
        if "\0" in "".join([*words, *extras.values()]):
            raise Error("the request has a zero byte. Leave it out.")
        for name in finished[:-MOST_REMEMBERED]:
            del self._jobs[name]
        job = self._jobs[job_id] = _Job(job_id)

        async def run() -> None:
            try:
                async with self._turn:
                    await job.run(words, output, {"HF_TOKEN": extras["hf_token"]} if extras.get("hf_token") else {})
            except Error as error:
                job.report("failed", str(error))

        def note_end(task: asyncio.Task[None]) -> None:
            if task.cancelled():
                job.report("stopped", "stopped, and left no file")
            elif task.exception():
                job.report("failed", repr(task.exception()))

        job.task = asyncio.create_task(run())
        job.task.add_done_callback(note_end)
        return job_id

    async def updates(self, job_id: str) -> AsyncIterator[Message]:
        """From where the job stands to its end. A slow reader misses some, but never the last."""
        job = self._find(job_id)
        while True:
            latest, changed = job.latest, job.changed
            yield latest
            if latest.status in _ENDS:
                return
            await changed.wait()

    async def stop(self, job_id: str) -> str:
        """Returns how it ended, once its process has."""
        job = self._find(job_id)
        if not job.task.cancelling():
            job.task.cancel()
        await asyncio.wait([job.task])
        return str(job.latest.status)

    async def stop_all(self) -> None:
        await asyncio.gather(*map(self.stop, self._jobs))
