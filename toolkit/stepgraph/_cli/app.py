"""The commands, their options and their help."""

import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import stepgraph as sg

from . import terminal
from .terminal import note, reporting_errors, say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

File = Annotated[Path, Argument(metavar="FILE", help="A program: .sgp or .onnx.")]
Output = Annotated[
    Path, Option("--output", "-o", metavar="OUT", help="The file to write: .sgp or .onnx.")
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. [default: the GPU, if any]")
]
Backend = Annotated[str, Option(metavar="NAME", help="auto, reference, compiled or onnxruntime.")]
BatchSize = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Rows in one run on one rank. [default: the example's]"),
]
_DATA = "An .npz or .safetensors file with an array for each feed."


def _print_version(wanted: bool) -> None:
    if not wanted:
        return
    from importlib.metadata import version

    try:
        kernels = f"built for {importlib.import_module('stepgraph._cuda').ARCHITECTURES}"
    except ModuleNotFoundError:
        kernels = "not built; fused ops run on the CPU only"
    except ImportError as error:
        kernels = f"built, but they do not load ({error})"
    say(f"stepgraph {sg.__version__}\ntorch {version('torch')}\nCUDA kernels: {kernels}")
    raise typer.Exit


def _import_modules(names: list[str] | None) -> None:
    for name in names or ():
        sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise typer.BadParameter(f"{name} cannot be imported: {error}.") from error


@app.callback()
def stepgraph(
    version: Annotated[
        bool,
        Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Show the version, and which kernels were built.",
        ),
    ] = False,
    modules: Annotated[
        list[str] | None,
        Option(
            "--import",
            metavar="MODULE",
            callback=_import_modules,
            help="Import a module that defines ops of your own. May be repeated.",
        ),
    ] = None,
) -> None:
    """Turn a model into one static training step, optimize it, check it and run it.

    \b
    Examples:
      stepgraph export model.py:build -o model.sgp
      stepgraph opt model.sgp --passes "training(Lamb(2e-3), precision='bf16')" -o train.sgp
      stepgraph show train.sgp --explain
      stepgraph show train.sgp --diff model.sgp
      stepgraph compare train.sgp
      stepgraph train train.sgp --data data.npz --epochs 10 --checkpoint run

    Exit status: 0, 1 for a failed comparison, 2 for bad input.
    """


@app.command()
def export(
    source: Annotated[
        str,
        Argument(metavar="SOURCE", help="model.onnx, or file.py:function that returns a Program."),
    ],
    output: Output,
    trainable: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="ONNX: train these initializers only. May be repeated."),
    ] = None,
    tie: Annotated[
        bool | None, Option(help="ONNX: make two weights that are transposes one parameter.")
    ] = None,
    example: Annotated[
        Path | None, Option(metavar="FILE", help="ONNX: one batch, as in --data, to size it by.")
    ] = None,
) -> None:
    """Write a model as a program file.

    \b
    Examples:
      stepgraph export model.py:build -o model.sgp
      stepgraph export model.onnx --trainable "classifier.*" -o model.sgp
    """
    with reporting_errors():
        from . import programs

        programs.check_destination(output)
        program = programs.export(source, trainable or None, tie, example)
        programs.write(program, output)


@app.command()
def opt(
    file: Annotated[Path, Argument(metavar="IN", help="A program: .sgp or .onnx.")],
    output: Output,
    passes: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="Passes, spelled as in Python. May be repeated."),
    ] = None,
    recipe: Annotated[Path | None, Option(metavar="FILE", help="A file that holds TEXT.")] = None,
    state: Annotated[
        Path | None,
        Option(metavar="CHECKPOINT", help="Take the weights from a checkpoint or .safetensors."),
    ] = None,
    show_diffs: Annotated[bool, Option("--show-diffs", help="Print each pass's changes.")] = False,
) -> None:
    """Apply passes or trained weights to a program, or convert it.

    \b
    Examples:
      stepgraph opt model.sgp --passes "Amp('fp16'), Backward(), Lamb(lr=1e-3)" -o train.sgp
      stepgraph opt model.onnx --recipe finetune.txt -o train.sgp
      stepgraph opt model.onnx --state run -o trained.onnx
    """
    with reporting_errors():
        from . import programs, recipes

        programs.check_destination(output)
        if passes and recipe:
            raise sg.StepgraphError("Both --passes and --recipe are given.", "keep one of them")
        chosen = [found for text in passes or () for found in recipes.parse(text, "--passes")]
        chosen += recipes.read(recipe) if recipe else []
        program = programs.read(file)
        if state:
            program = programs.with_weights(program, state)
        programs.write(programs.apply(program, chosen, show_diffs), output)


@app.command()
def show(
    file: File,
    diff: Annotated[
        Path | None, Option(metavar="OTHER", help="Show the changes from OTHER to FILE.")
    ] = None,
    summary: Annotated[
        bool, Option("--summary", help="Only the passes, feeds, outputs and op counts.")
    ] = False,
    lowered: Annotated[
        bool, Option("--lowered", help="What will really run: the backward's ops, each kernel.")
    ] = False,
    explain: Annotated[
        bool, Option("--explain", help="Each layer, and what fused it or why nothing did.")
    ] = False,
    memory: Annotated[
        bool, Option("--memory", help="What one rank's GPU memory consists of. It needs no GPU.")
    ] = False,
    device: Annotated[
        str | None, Option(help="With --lowered: cpu or cuda. By default the GPU, if there is one.")
    ] = None,
    ranks: Annotated[int | None, Option(help="For --lowered and --memory.")] = None,
) -> None:
    """Print a program, or what differs between two.

    \b
    Examples:
      stepgraph show train.sgp --summary
      stepgraph show train.sgp --diff model.sgp
      stepgraph show train.sgp --lowered --ranks 8
    """
    with reporting_errors():
        from . import descriptions, programs

        if bool(diff) + lowered + memory + explain > 1:
            cause = "--diff, --explain, --lowered and --memory exclude each other."
            raise sg.StepgraphError(cause, "pass one of them")
        if (device and not lowered) or (ranks is not None and not (lowered or memory)):
            raise sg.StepgraphError("A program names no device or rank count.", "add --lowered")
        program = programs.read(file)
        if memory:
            say(str(sg.estimate_memory(program, ranks=ranks)))
        elif explain:
            say(program.explain(), terminal.EXPLANATION)
        elif lowered:
            say(descriptions.lowered(program, device, ranks, summary), terminal.PROGRAM)
        elif diff:
            text = descriptions.changes(programs.read(diff), program, (diff, file), summary)
            say(text, terminal.DIFF)
        else:
            say(
                descriptions.summary(program) if summary else descriptions.text(program),
                terminal.PROGRAM,
            )


@app.command()
def compare(
    file: File,
    baseline: Annotated[
        Path | None,
        Option(metavar="OTHER", help="[default: FILE without its optimizing passes]"),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="FILE", help=f"{_DATA} [default: the example]")
    ] = None,
    batch_size: BatchSize = None,
    batches: Annotated[int, Option(min=1, metavar="N", help="How many batches of the data.")] = 8,
    ranks: Annotated[int, Option(min=1, metavar="N", help="Start this many local workers.")] = 1,
    rtol: Annotated[
        float | None,
        Option(
            min=0,
            metavar="X",
            help="Ask only that each tensor lie within this relative distance. Against an OTHER "
            "of another precision, the default is 1e-2 for fp16 and 5e-2 for bf16.",
        ),
    ] = None,
    device: Device = None,
    backend: Backend = "auto",
    json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check a program against its baseline; exit with 1 if they differ.

    \b
    Examples:
      stepgraph compare train.sgp --data data.npz --ranks 2
      stepgraph compare model-fp16.onnx --baseline model.onnx --json
    """
    with reporting_errors():
        from . import programs
        from .data import Data

        program, other = programs.read(file), programs.read(baseline) if baseline else None
        if batch_size and not data:
            raise sg.StepgraphError("--batch-size cuts up --data.", "give both, or neither")
        feeds = Data(data, program, batch_size).first_batches(batches) if data else None
        if other and rtol is None and (rtol := programs.precision_gap(program, other)):
            note(f"note: the two differ in precision, so they are compared with --rtol {rtol}")
        report = sg.compare(
            program,
            feeds,
            baseline=other,
            device=device,
            backend=backend,
            ranks=ranks,
            rtol=rtol,
        )
        say(report.to_json()) if json else say(str(report), terminal.REPORT)
        if not report.ok:
            raise typer.Exit(terminal.FAILED_COMPARISON)


@app.command()
def train(
    file: File,
    data: Annotated[Path, Option(metavar="FILE", help=_DATA)],
    epochs: Annotated[
        int, Option(min=1, metavar="N", help="In all, counting those of the checkpoint.")
    ] = 1,
    batch_size: BatchSize = None,
    lr: Annotated[
        float | None,
        Option(min=0, metavar="X", help="[default: the checkpoint's, or else the program's]"),
    ] = None,
    warmup: Annotated[
        int | None, Option(min=0, metavar="N", help="Raise the rate from 0 over N updates.")
    ] = None,
    decay: Annotated[
        str | None,
        Option(metavar="NAME", help="Of the rate after the warm-up: constant, linear or cosine."),
    ] = None,
    final_lr: Annotated[
        float | None, Option(min=0, metavar="X", help="Where the decay ends. [default: 0]")
    ] = None,
    validation: Annotated[
        Path | None, Option(metavar="FILE", help="Print the loss on this data after each epoch.")
    ] = None,
    validation_program: Annotated[
        Path | None,
        Option(metavar="OTHER", help="The model in eval mode. [default: FILE without dropout]"),
    ] = None,
    checkpoint: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Resume from here, and save here after each epoch and on SIGTERM or Ctrl-C. "
            "[default: a new folder, FILE-run1]",
        ),
    ] = None,
    start_from: Annotated[
        Path | None, Option(metavar="FOLDER", help="Go on from another run's checkpoint.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="The final weights. [default: model.safetensors, in the checkpoint's folder]",
        ),
    ] = None,
    frozen: Annotated[bool, Option(help="Save the weights that do not train, too.")] = True,
    save_every: Annotated[
        int | None, Option(min=1, metavar="N", help="Also save after every N updates.")
    ] = None,
    shuffle: Annotated[bool, Option(help="Take the rows in a new order in each epoch.")] = True,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, metavar="N", help="Of the order, and of dropout.")
    ] = 0,
    device: Device = None,
    backend: Backend = "auto",
) -> None:
    """Train a program on arrays, resuming from its checkpoint.

    \b
    Examples:
      stepgraph train train.sgp --data data.npz --epochs 10 --checkpoint run
      stepgraph train train.sgp --data data.npz --validation held.npz --warmup 100 --decay cosine
      torchrun --nproc-per-node 8 -m stepgraph train train.sgp --data data.npz --checkpoint run
    """
    with reporting_errors():
        from . import programs
        from .data import Data
        from .training import loop
        from .training.validation import Validation

        program = programs.read(file)
        rates = {"lr": lr, "warmup": warmup, "decay": decay, "final_lr": final_lr}
        plan = loop.Plan(
            name=file.stem,
            epochs=epochs,
            checkpoint=checkpoint,
            start_from=start_from,
            save_every=save_every,
            weights=output,
            frozen=frozen,
            shuffle=shuffle,
            seed=seed,
            schedule={name: given for name, given in rates.items() if given is not None},
            device=device,
            backend=backend,
        )
        plan.check(program)
        if validation_program and not validation:
            raise sg.StepgraphError("--validation-program has no data.", "add --validation FILE")
        for given in filter(None, (data, validation)):
            if output and output.resolve() == given.resolve():
                raise sg.StepgraphError(f"--output would replace {given}.", "name another file")
        evaluated = programs.read(validation_program) if validation_program else program
        held_out = Validation(validation, batch_size, evaluated) if validation else None
        loop.train(program, Data(data, program, batch_size), held_out, plan)


@app.command()
def passes(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="Describe this pass in full.")
    ] = None,
) -> None:
    """List the passes and their options, in the order in which they go.

    \b
    Examples:
      stepgraph passes
      stepgraph passes Lamb
    """
    with reporting_errors():
        from . import catalog

        say(catalog.manual(name) if name else catalog.overview(), {r"(?m)^ {0,2}\w+": "bold"})
