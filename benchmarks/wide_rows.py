"""The rows of `wide.py`: every command, public function and route, each with its floor.

A row's name starts with what it covers. After a colon, it may say which use of that it times.
"""

import contextlib
import functools
import inspect
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import httpx
import typer
import wide_floors as floors
from common import running_server
from wide_floors import Seconds, timed
from wide_inputs import SMALL

import resnetkit
from resnetkit.cli.commands import app

COMMANDS = typer.main.get_command(app).commands
RESNET = (sys.executable, "-m", "resnetkit")
REFUSED = 2  # the exit status
REQUESTS = 50  # in the row of a route
ANNOUNCEMENTS = {"serve": "Serving at", "label": "Label at"}

# What a process cannot start without.
PLAIN = "numpy, PIL.Image"
TORCH = f"{PLAIN}, torch"
MATPLOTLIB = f"{PLAIN}, matplotlib.figure"
ONNX_RUNTIME = f"{PLAIN}, onnxruntime"
EXPORTER = f"{TORCH}, torch._dynamo, onnxscript, onnxruntime"


@dataclass(frozen=True)
class Row:
    name: str
    floors: Sequence[Callable]
    has_sizes: bool = True  # or else it takes no input that could grow

    def measure(self, inputs):
        """Return the `Seconds` of this row's work on `inputs`."""
        raise NotImplementedError

    def floor(self, inputs):
        return sum((floor(inputs) for floor in self.floors), Seconds())


def words_of(line, inputs):
    """Return a command line's words, with the inputs that they name in braces filled in."""
    return [word.format_map(inputs) for word in line.split()]


def keywords_of(line, inputs):
    """Return the keywords with which a command line calls the function of its name."""
    name, *words = words_of(line, inputs)
    parameters = inspect.signature(getattr(resnetkit, name)).parameters
    parsed = COMMANDS[name].make_context(name, words).params
    return {key: value for key, value in parsed.items() if key in parameters and value}


# Commands and functions


@dataclass(frozen=True, kw_only=True)
class Command(Row):
    """A command, from the start of its process to the end."""

    line: str
    imports: str = TORCH
    status: int = 0

    def measure(self, inputs):
        return timed(self._run, words_of(self.line, inputs))

    def floor(self, inputs):
        return floors.importing(self.imports) + super().floor(inputs)

    def _run(self, words):
        process = subprocess.run([*RESNET, *words], capture_output=True, text=True)
        if process.returncode != self.status:
            sys.exit(f"{self.name} ended with status {process.returncode}.\n{process.stderr}")


@dataclass(frozen=True, kw_only=True)
class ServerStart(Command):
    """A server's process, which is stopped after its first answer."""

    as_function: bool = False  # which blocks, and so needs a process too

    def measure(self, inputs):
        name = self.line.split()[0]
        command = [*RESNET, *words_of(self.line, inputs)]
        if self.as_function:
            call = f"resnetkit.{name}(**{keywords_of(self.line, inputs)}, port=0, progress=note)"
            note = "def note(event): print(event.text, file=sys.stderr)"
            command = [sys.executable, "-c", f"import resnetkit, sys\n{note}\n{call}"]

        def start_and_stop():
            with connected(command, name) as server:
                server.get("/")

        return timed(start_and_stop)


@dataclass(frozen=True, kw_only=True)
class Function(Row):
    """The function behind a command line, in a process that has done its imports."""

    line: str

    def measure(self, inputs):
        function = getattr(resnetkit, self.line.split()[0])
        if inputs.scale == SMALL and self.has_sizes:  # some imports wait for the first call
            function(**keywords_of(self.line, inputs))
        return timed(function, **keywords_of(self.line, inputs))


@dataclass(frozen=True, kw_only=True)
class PythonOnly(Row):
    """A function that has no command."""

    timing: Callable

    def measure(self, inputs):
        return self.timing(inputs)


def command(line, *row_floors, use=None, has_sizes=True, **options):
    """Return the row of a command."""
    name = f"resnet {line.split()[0]}" + (f": {use}" if use else "")
    kind = ServerStart if line.split()[0] in ANNOUNCEMENTS else Command
    return kind(name, row_floors, has_sizes, line=line, **options)


def command_and_function(line, *row_floors, **options):
    """Return the rows of a command, and of its function with the same arguments."""
    row = command(line, *row_floors, **options)
    name = f"resnetkit.{line.split()[0]}"
    if isinstance(row, ServerStart):
        return row, ServerStart(**vars(row) | {"name": name, "as_function": True})
    return row, Function(name, row.floors, row.has_sizes, line=line)


def time_load(inputs):
    return timed(resnetkit.load, inputs.model_file)


def time_loaded_predict(inputs):
    return timed(resnetkit.load(inputs.models.classifier).predict, inputs.files)


def time_network(inputs):
    return timed(resnetkit.network, inputs.architecture, 1000)


def time_accelerate(inputs):
    return timed(resnetkit.accelerate, resnetkit.network(inputs.architecture, 1000))


# Routes


class Server:
    """A running server, and a client of it."""

    def __init__(self, process, client):
        self.process = process
        self.client = client

    def get(self, path, **query):
        return self.client.get(path, params=query).raise_for_status()

    def post(self, path, **body):
        return self.client.post(path, json=body).raise_for_status().json()

    def timed(self, send):
        """Return the time of REQUESTS calls of `send`, in the client and the server together."""

        def send_all():
            for _ in range(REQUESTS):
                send()

        before = sum(self.process.cpu_times()[:2])
        in_client = timed(send_all)
        return in_client + Seconds(cpu=sum(self.process.cpu_times()[:2]) - before)


@contextlib.contextmanager
def connected(command, name):
    """Start the server `name` on loopback, and yield it as a `Server`."""
    with (
        running_server(command, ANNOUNCEMENTS[name], stdout=subprocess.DEVNULL) as (
            process,
            address,
        ),
        httpx.Client(base_url=address, timeout=600, trust_env=False) as client,
    ):
        yield Server(process, client)
    process.wait()


SERVE = "serve {models.classifier}"
LABEL = "label {photos} --out {labels} --model resnet18"
open_servers = contextlib.ExitStack()


@functools.cache
def server_for(name, inputs):
    """Return the server that the routes share, once it is idle. `open_servers` stops it."""
    command = [*RESNET, *words_of(SERVE if name == "serve" else LABEL, inputs)]
    server = open_servers.enter_context(connected(command, name))
    while name == "label" and _is_computing_features(server):
        time.sleep(0.5)
    return server


def _is_computing_features(server):
    summary = server.post("/summary", names=[])["summary"]
    return summary["ready"] < summary["photos"] and not summary["failure"]


@dataclass(frozen=True, kw_only=True)
class Route(Row):
    """REQUESTS uses of a route, one after another. `floors` are those of one use."""

    # Takes the server and the inputs, and returns a function that uses the route once.
    sender: Callable | None = None  # by default a request with no body

    def measure(self, inputs):
        name, method, path = self.name.split()
        server = server_for(name, inputs)
        if self.sender:
            return server.timed(self.sender(server, inputs))
        return server.timed(lambda: server.client.request(method, path).raise_for_status())

    def floor(self, inputs):
        server = server_for(self.name.split()[0], inputs)
        round_trips = server.timed(lambda: server.client.get("/no/such/route"))
        return round_trips + super().floor(inputs) * REQUESTS


def upload(server, inputs):
    files = {"file": inputs.photo.read_bytes()}
    return lambda: server.client.post("/predict", files=files).raise_for_status()


def grid(server, inputs):
    return lambda: server.post("/grid")


def cards(server, inputs):
    names = _names_on_grid(server)
    return lambda: server.post("/cards", names=names)


def summary(server, inputs):
    names = _names_on_grid(server)
    return lambda: server.post("/summary", names=names)


def decision(server, inputs):
    card = server.post("/grid")["grid"]["cards"][0]
    change = {"name": card["name"], "was": card["mark"], "now": {"label": _classes(inputs)[0]}}

    def send():
        server.post("/decisions", changes=[change])
        change.update(was=change["now"], now=change["was"])

    return send


def renaming(server, inputs):
    names = [_classes(inputs)[0], "another name"]

    def send():
        server.post("/classes", old=names[0], new=names[1])
        names.reverse()

    return send


def merge_and_undo(server, inputs):
    old, new, *_ = _classes(inputs)

    def send():
        merge = server.post("/classes", old=old, new=new, may_merge=True)["merge"]
        server.post("/undo-merge", merge=merge)

    return send


def picture(server, inputs):
    names = itertools.cycle(file.relative_to(inputs.photos).as_posix() for file in inputs.files)
    return lambda: server.get("/photo", name=next(names))


def page_script(server, inputs):
    return lambda: server.get("/main.js")


def decoding_a_file(inputs):
    return floors.decoding(inputs) * (1 / len(inputs.files))


def _names_on_grid(server):
    return [card["name"] for card in server.post("/grid")["grid"]["cards"]]


def _classes(inputs):
    return sorted(folder.name for folder in inputs.photos.iterdir())


# The table

CLASSIFYING = (floors.decoding, floors.classifying)
DETECTING = (floors.decoding_boxed, floors.detecting)
COPYING = (floors.reading_weights, floors.writing_weights)
ROWS = [
    *command_and_function("check {photos}", floors.decoding, imports=PLAIN),
    command("check {boxes}", floors.decoding_boxed, use="boxes", imports=PLAIN),
    *command_and_function(
        "train {photos} --out {new} --model resnet18 --epochs 1", *CLASSIFYING, floors.one_epoch
    ),
    command("train {photos} --out {new}", floors.decoding, floors.default_network, use="default"),
    command(
        "train {boxes} --out {new} --steps {detector_steps} --batch-size {detector_batch}",
        floors.decoding_boxed,
        floors.detector_steps,
        use="boxes",
    ),
    command("train {unlabelled} --out {new}", use="refusal", imports=PLAIN, status=REFUSED),
    *command_and_function("eval {models.classifier} {photos}", *CLASSIFYING),
    command("eval {models.detector} {boxes}", *DETECTING, use="boxes"),
    command(
        "eval {models.export} {photos}",
        floors.decoding,
        floors.running_export,
        use="export",
        imports=ONNX_RUNTIME,
    ),
    command("eval {new} {photos}", use="refusal", has_sizes=False, imports=PLAIN, status=REFUSED),
    *command_and_function("predict {models.classifier} {photos}", *CLASSIFYING),
    command(
        "predict {models.default_classifier} {photo}",
        floors.reading_default_weights,
        floors.decoding_one,
        floors.default_network_once,
        use="one photo",
    ),
    command(
        "predict {models.export} {photo}",
        floors.decoding_one,
        floors.running_export_once,
        use="export",
        imports=ONNX_RUNTIME,
    ),
    command("predict {models.detector} {boxes}", *DETECTING, use="boxes"),
    command("predict {new} {photo}", use="refusal", has_sizes=False, imports=PLAIN, status=REFUSED),
    *command_and_function(
        "report {models.classifier} --out {new}", has_sizes=False, imports=MATPLOTLIB
    ),
    command(
        "report {models.classifier} {models.rival} --data {photos} --out {new}",
        *CLASSIFYING,
        floors.classifying,
        use="two runs",
    ),
    *command_and_function("info {model_file}", floors.reading_weights),
    command("info {models.detector}", use="detector", has_sizes=False),
    command("info {models.export}", use="export", has_sizes=False, imports=ONNX_RUNTIME),
    command("info", use="names", has_sizes=False, imports=PLAIN),
    *command_and_function("convert {checkpoint} --out {new}.safetensors", *COPYING),
    command("convert {model_file} --out {new} --to timm", *COPYING, use="to timm"),
    *command_and_function(
        "export {models.classifier} --out {new}.onnx",
        floors.tracing,
        has_sizes=False,
        imports=EXPORTER,
    ),
    command(
        "export {models.classifier} --out {new}.onnx --int8 --data {photos}",
        floors.tracing,
        floors.decoding,
        floors.classifying_in_fp32,
        use="int8",
        imports=EXPORTER,
    ),
    *command_and_function("index {models.classifier} {photos} --out {new}", *CLASSIFYING),
    *command_and_function("search {index} {photo}", floors.decoding_one, floors.classifying_one),
    *command_and_function(
        "study degradation {photos} --out {new} --depths 20 --steps {study_steps} "
        f"--batch-size {floors.STUDY_BATCH}",
        floors.decoding,
        floors.study_steps,
    ),
    command("study figures --out {new}", use="figures", has_sizes=False, imports=MATPLOTLIB),
    *command_and_function("demo --out {new}", floors.demo_steps, has_sizes=False),
    *command_and_function("serve {model_file}", floors.reading_weights),
    *command_and_function(LABEL),
    PythonOnly("resnetkit.load", [floors.reading_weights], timing=time_load),
    PythonOnly("resnetkit.load: predict", CLASSIFYING, timing=time_loaded_predict),
    PythonOnly("resnetkit.network", [floors.drawing_weights], timing=time_network),
    PythonOnly("resnetkit.accelerate", [], timing=time_accelerate),
    Route("serve POST /predict", [floors.decoding_one, floors.classifying_one], sender=upload),
    Route("serve GET /health", [], has_sizes=False),
    Route("serve HEAD /health", [], has_sizes=False),
    Route("serve GET /metrics", [], has_sizes=False),
    Route("serve GET /openapi.json", [], has_sizes=False),
    Route("serve GET /", [], has_sizes=False),
    Route("label GET /", [], has_sizes=False),
    Route("label GET /{name}", [], has_sizes=False, sender=page_script),
    Route("label GET /photo", [decoding_a_file], sender=picture),
    Route("label POST /grid", [], sender=grid),
    Route("label POST /cards", [], sender=cards),
    Route("label POST /summary", [], sender=summary),
    Route("label POST /decisions", [], sender=decision),
    Route("label POST /classes", [], sender=renaming),
    Route("label POST /undo-merge", [], sender=merge_and_undo),
]
