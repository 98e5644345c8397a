"""Follows a page as a reader does: saves its files, and types its commands into one shell.

| Block | The reader |
|---|---|
| Any whose first line is `# NAME.SUFFIX` | Saves it under that name. |
| `sh` | Runs it, and every command must succeed. After `<!-- test: fails -->` one must fail. |
| `text` | Finds its lines, in order, in the output of the commands before. `...` is anything. |

After `<!-- test: wait -->` the commands are repeated until their output is as the page says.
"""

import contextlib
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from programs import CHECKOUT, Program, eventually

_BLOCK = re.compile(r"^(?:<!-- test: (\w+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"# (\w+\.\w+)\n")
_DECIMAL = r"\d+\.\d+"
_SECONDS = 240


@dataclass
class Step:
    commands: str
    manner: str
    expected: str = ""


def read(page, replacements=None):
    """The page's files by name, and its steps."""
    text = (CHECKOUT / page).read_text()
    for old, new in (replacements or {}).items():
        assert old in text, f"{page} no longer has {old!r}"
        text = text.replace(old, str(new))
    files, steps = {}, []
    for manner, language, body in _BLOCK.findall(text):
        assert manner in ("", "fails", "wait")
        if name := _FILE_NAME.match(body):
            files[name[1]] = body
        elif language == "sh":
            steps.append(Step(body, manner))
        else:
            assert language == "text", f"nothing runs this block of {page}:\n{body}"
            steps[-1].expected += body
    return files, steps


def first_missing_line(expected, output, varying=_DECIMAL):
    """Spacing does not count, and neither does what matches `varying`."""

    def lines(text):
        return [" ".join(line.split()) for line in re.sub(varying, "#", text).splitlines()]

    remaining = iter(lines(output))
    for line in filter(None, lines(expected)):
        pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
        if line != "..." and not any(re.fullmatch(pattern, each) for each in remaining):
            return line
    return None


class Reader(contextlib.ExitStack):
    """Works in an empty folder under `scratch`, with this environment's commands on its PATH."""

    def __init__(self, scratch, env=None, path=()):
        super().__init__()
        self.folder, self._scratch, self._count = scratch / "folder", scratch, 0
        self.folder.mkdir()
        path = [Path(sys.executable).parent, *path, os.environ["PATH"]]
        env = {"PATH": os.pathsep.join(map(str, path)), "TMPDIR": scratch, **(env or {})}
        os.mkfifo(keys := scratch / "keys")
        # For reading too, or this would wait for the shell.
        self._keys = self.enter_context(open(os.open(keys, os.O_RDWR), "w", buffering=1))  # noqa: SIM115
        self._shell = self.enter_context(Program(["bash", keys], env, self.folder))
        self._keys.write("trap 'failed=1' ERR\n")

    def follow(self, files, steps, varying=_DECIMAL):
        """Returns the output of each step. Nothing may be running after the last."""
        assert steps
        for name, text in files.items():
            (self.folder / name).write_text(text)
        outputs = [self._take(step, varying) for step in steps]
        self._keys.write("exit\n")
        self._shell.wait(10)
        return outputs

    def _take(self, step, varying):
        deadline = time.monotonic() + _SECONDS
        while True:
            has_failed, output = self._type(step.commands)
            missing = first_missing_line(step.expected, output, varying)
            if has_failed == (step.manner == "fails") and missing is None:
                return output
            assert step.manner == "wait" and time.monotonic() < deadline, (
                f"{step.commands}{has_failed=}, {missing=}, in:\n{output}\n{self._logs()}"
            )
            time.sleep(0.5)

    def _type(self, commands):
        self._count += 1
        output, done = (self._scratch / f"{self._count}.{kind}" for kind in ("output", "done"))
        self._keys.write(f"failed=0; {{\n{commands}\n}} &> '{output}'; echo $failed > '{done}'\n")
        failed = eventually(
            lambda: done.exists() and done.read_text(),
            lambda: f"{commands}{self._shell.outcome()}\n{self._logs()}",
            _SECONDS,
        )
        return failed != "0\n", output.read_text().replace(f"{self.folder}/", "")

    def _logs(self):
        paths = [*self._scratch.glob(f"{self._count}.output"), *self.folder.glob("*.log")]
        return "".join(f"--- {path.name}\n{path.read_text()[-4000:]}\n" for path in paths)
