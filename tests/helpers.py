"""Data and processes that many tests need."""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.csv as pcsv
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from fmstream.progress import Progress

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "fmstream"]
QUICK = {"label": "click", "no_tune": True, "holdout": 0, "epochs": 2}
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TIMEOUT = 180  # Seconds. Enough to compile kernels on a busy machine.


def flags(**settings):
    words = []
    for name, value in settings.items():
        words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words


class Process(subprocess.Popen):
    """A process that is never waited for without limit, and does not outlive its test."""

    started: ClassVar[list["Process"]] = []

    def __init__(self, command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # In a session of its own, so that its children can be killed with it.
        super().__init__([*map(str, command)], start_new_session=True, **pipes | options)
        self.started.append(self)

    def wait(self, timeout=None):
        return super().wait(TIMEOUT if timeout is None else timeout)

    def communicate(self, input=None, timeout=None):
        return super().communicate(input, TIMEOUT if timeout is None else timeout)

    def end(self):
        # Once it has been waited for, its id may belong to another process.
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()


def execute(command, input=None, timeout=None, **options):
    """Like `subprocess.run`, with the output captured as text."""
    if input is not None:
        options["stdin"] = subprocess.PIPE
    process = Process(command, **options)
    try:
        stdout, stderr = process.communicate(input, timeout)
    finally:
        process.end()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def shell(script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = execute(["sh", "-ec", script], env=os.environ | {"PATH": path})
    assert done.returncode == 0, f"{script}\n{done.stderr}"


def run_examples(page):
    """Run a page's shell and Python examples, in order."""
    examples, names = EXAMPLE.findall(page.read_text()), {}
    assert examples
    for language, code in examples:
        if language == "python":
            exec(code, names)
        else:
            shell(code)


def run(*words, code=0, **options):
    done = execute([*COMMAND, *words], **options)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_json(*words, **options):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(run(*words, "--json", **options).stdout, parse_constant=refuse)


def start(*words, **options):
    return Process([*COMMAND, *words], **options)


def wait_until(condition, process=None):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None or condition(), process.stderr.read()
        time.sleep(0.002)


def small_disk(size):
    """Options for a process whose files cannot grow past `size` bytes."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def clicks(rows, seed=0, base=-1.2, extra=0):
    """Ads are clicked on sites of their own topic, which only an interaction can learn."""
    random = np.random.default_rng(seed)
    site, ad, user = (random.integers(count, size=rows) for count in (20, 30, 300))
    price = random.lognormal(2, 1, rows).round(2)
    odds = base + 2 * (site % 4 == ad % 4) + 0.6 * (user % 3 - 1) - 0.5 * (np.log(price) - 2)
    return pa.table({
        "site": np.array([f"site{n}" for n in range(20)])[site],
        "ad": np.array([f"ad{n}" for n in range(30)])[ad],
        "user_id": user,
        "price": pa.array(price, mask=random.random(rows) < 0.05),
        **{f"noise{n}_id": random.integers(50, size=rows) for n in range(extra)},
        "click": (random.random(rows) < 1 / (1 + np.exp(-odds))).astype(np.int8),
    })  # fmt: skip


def with_column(table, name, values):
    rest = table.drop_columns(name) if name in table.column_names else table
    return rest.append_column(name, values if hasattr(values, "type") else pa.array(values))


def write(path, content, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".csv":
        pcsv.write_csv(content, path)
    else:
        pq.write_table(content, path, **options)
    return path


def model_bytes(folder):
    return Path(folder, "model.safetensors").read_bytes()


def weights_of(folder):
    """The tensors alone, for runs whose records differ."""
    tensors = load_file(os.path.join(folder, "model.safetensors"))
    return {name: values.tobytes() for name, values in tensors.items()}


def through_onnx(path, rows):
    import onnxruntime

    def cell(value, kind):
        if kind == "tensor(string)":
            return "" if value is None else str(value)
        return value.timestamp() if isinstance(value, datetime) else np.float64(value)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = {
        i.name: np.array([cell(r[i.name], i.type) for r in rows]) for i in session.get_inputs()
    }
    return session.run(None, inputs)[0]


def roles_of(report):
    return {column["column"]: column["role"] for column in report["columns"]}


class StopAfter(Progress):
    """Asks the run to stop, as SIGTERM does, after some steps of learning."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.learning = steps, False

    def phase(self, name, rows=None):
        if rows is not None:
            self.learning = name in ("training", "held-out rows")
        return super().phase(name, rows)

    def advance(self, rows):
        self.steps -= self.learning
        self.stop_requested = self.steps <= 0
