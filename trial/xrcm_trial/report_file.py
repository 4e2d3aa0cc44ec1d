"""The file that xrcm-report writes: a summary, and then each step with all that it printed."""

import re
from dataclasses import dataclass

from .system import Failure, printable

OK, FAILED, TIMED_OUT, SKIPPED, UNFINISHED = "ok", "FAILED", "TIMED OUT", "skipped", "UNFINISHED"

_MAX_STEP_CHARACTERS = 100_000
# No step reads a key. This is for one that a program prints by mistake.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|\Z)", re.DOTALL)


@dataclass
class Step:
    title: str
    result: str = UNFINISHED
    remark: str = ""
    seconds: float = 0
    text: str = ""

    def summary(self) -> str:
        remark = self.remark.partition("\n")[0]
        return f"{self.result:<11}{self.title}" + (f": {remark}" if remark else "")


class ReportFile:
    """It is written anew at each change, so a report that is killed still shows where it was."""

    def __init__(self, path: str, heading: list[str]) -> None:
        try:
            self._file = open(path, "x", encoding="utf-8")
        except FileExistsError:
            raise Failure(f"{path!r} exists, and is never replaced; see --output") from None
        except OSError as error:
            raise Failure(f"cannot create {path!r}: {error.strerror}; see --output") from None
        self._heading = heading
        self.steps: list[Step] = []

    def save(self) -> None:
        parts = [*self._heading, "", "== Summary", *(step.summary() for step in self.steps)]
        for step in self.steps:
            if step.text or "\n" in step.remark:
                parts += ["", f"== {step.title}: {step.result} ({step.seconds:.1f} s)",
                          *filter(None, [step.remark, _shorten(_redact(step.text.rstrip()))])]
        self._file.seek(0)
        self._file.write(printable(_redact("\n".join(parts))) + "\n")
        self._file.truncate()
        self._file.flush()


def _redact(text: str) -> str:
    return _PRIVATE_KEY.sub("[a private key was removed]", text)


def _shorten(text: str) -> str:
    half = _MAX_STEP_CHARACTERS // 2
    if len(text) <= 2 * half:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half} characters are left out]\n{text[-half:]}"
