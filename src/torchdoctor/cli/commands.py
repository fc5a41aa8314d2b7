"""Each command is a function whose annotations declare its arguments.

Its docstring is its help. A command imports its feature only when it runs, which keeps help and
completion quick.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from torchdoctor.cli.declarations import Argument, Option, Unparsed
from torchdoctor.cli.options import (
    DEFAULT_SECONDS,
    AsTask,
    FormatOption,
    Modelling,
    ModellingAJob,
    ModellingASite,
    NodeFile,
    PathsArgument,
    PathsOrJobs,
    RuleFolders,
    Timeout,
    TimeoutForEach,
    in_session,
    parse_capability,
    parse_depth,
    parse_devices,
    parse_gpu_count,
    parse_jobs,
)
from torchdoctor.core import memory
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.output.terminal import show


@memory.limited()
def scan(
    options: ModellingAJob,
    paths: PathsOrJobs = (),
    node: NodeFile = None,
    report_format: FormatOption = "text",
) -> int:
    """Say whether torch or a job will load, and if not, why.

    It changes nothing, and runs none of the code that it reads. Given wheels, it says whether
    they would load once installed, and which to install.

    Example: torchdoctor scan train.py
    """
    from torchdoctor import api
    from torchdoctor.output.reports import print_report

    options = in_session(replace(options, node=node), paths)
    return print_report(api.scan(paths, options), report_format)


@memory.limited()
def tree(
    options: ModellingAJob,
    paths: PathsOrJobs = (),
    tree_format: Annotated[
        Literal["text", "ldd", "dot"], Option("--format", "A drawn tree, ldd's lines, or Graphviz.")
    ] = "text",
) -> int:
    """Show what gets loaded, and how each library is found.

    Example: torchdoctor tree --format dot | dot -Tsvg > loads.svg
    """
    from torchdoctor.features.inspect.tree import print_tree

    return print_tree(paths, options, tree_format)


@memory.limited()
def why(
    options: ModellingAJob,
    name: Annotated[str, Argument("NAME", "A library, or a C or C++ symbol.")],
    paths: PathsOrJobs = (),
) -> int:
    """Show who asks for a library or symbol, and what won.

    Every place that was tried is listed, with the copies that lost.

    Example: torchdoctor why libcudart.so.12
    """
    from torchdoctor.features.inspect.why import print_why

    return print_why(name, paths, options)


@memory.limited()
def fix(
    options: ModellingAJob,
    paths: PathsOrJobs = (),
    add_path: Annotated[
        Sequence[str],
        Option("--add-path", "Add DIR to named files, and to others that need it.", "DIR"),
    ] = (),
    remove_path: Annotated[
        Sequence[str], Option("--remove-path", "Remove DIR from search paths.", "DIR")
    ] = (),
    add_origin: Annotated[
        bool, Option("--add-origin", "Like --add-path, for each file's own folder.")
    ] = False,
    set_interpreter: Annotated[
        str | None, Option("--set-interpreter", "Give programs this loader.", "FILE")
    ] = None,
    clear_execstack: Annotated[
        bool, Option("--clear-execstack", "Clear requests for an executable stack.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", "Show the plan, and write nothing.")] = False,
    force: Annotated[bool, Option("--force", "Skip the checks on DIR, FILE and the host.")] = False,
    engine: Annotated[
        Literal["builtin", "lief"], Option("--engine", "The ELF editor.")
    ] = "builtin",
    report_format: FormatOption = "text",
) -> int:
    """Repair an install, in a way that `undo` can take back.

    With no edit named, it plans the smallest repairs itself.

    Example: torchdoctor fix --add-path $EBROOTCUDACORE/lib
    """
    from torchdoctor import api
    from torchdoctor.output.progress import copy_progress
    from torchdoctor.output.reports import print_report

    with copy_progress() as progress:
        report = api.fix(
            paths,
            in_session(options, paths),
            add_path=add_path,
            remove_path=remove_path,
            add_origin=add_origin,
            set_interpreter=set_interpreter,
            clear_execstack=clear_execstack,
            dry_run=dry_run,
            force=force,
            engine=engine,
            progress=progress,
        )
    return print_report(report, report_format)


def undo(
    paths: Annotated[
        Sequence[str],
        Argument(
            "[PATH]...",
            "A file, a folder, an install, an R library, an environment or a script. "
            "By default, the working directory and the installs that this shell would use.",
        ),
    ] = (),
    forget: Annotated[
        bool, Option("--forget", "Keep the changes, and drop their backups.")
    ] = False,
) -> int:
    """Put back, byte for byte, what fix and setrpaths changed.

    Example: torchdoctor undo $R_LIBS/torch
    """
    from torchdoctor import api
    from torchdoctor.features.undo.render import undo_lines

    show(undo_lines(api.undo(paths, forget=forget)))
    return 0


def preflight(
    options: Modelling,
    words: Annotated[Sequence[str], Unparsed("--", "[-- COMMAND...]")],
    paths: PathsArgument = (),
    gpus: Annotated[
        int | None,
        Option(
            "--gpus",
            "The GPUs that the job needs on a node. By default, one if Slurm gave any.",
            "N",
            parse_gpu_count,
        ),
    ] = None,
    devices: Annotated[
        tuple[int, ...], Option("--devices", "The GPU indices that it uses.", "0,1", parse_devices)
    ] = (),
    min_capability: Annotated[
        tuple[int, int] | None,
        Option(
            "--min-capability",
            "The oldest GPU that will do: 8.0 for bf16.",
            "X.Y",
            parse_capability,
        ),
    ] = None,
    require: Annotated[
        Sequence[str], Option("--require", "A package whose import has to work.", "PACKAGE")
    ] = (),
    probe: Annotated[
        bool, Option("--probe", "Really make the imports, and compute a tensor.")
    ] = False,
    all_nodes: Annotated[bool, Option("--all-nodes", "Check every node of the job.")] = False,
    node: NodeFile = None,
    warn_only: Annotated[bool, Option("--warn-only", "Report, and go on regardless.")] = False,
    timeout: Timeout = DEFAULT_SECONDS,
    save: Annotated[str | None, Option("--save", "Also write a JSON report there.", "FILE")] = None,
    report_format: FormatOption = "text",
    as_task: AsTask = False,
) -> int:
    """Check torch, GPUs, driver and CPU, then become COMMAND.

    On an error, COMMAND does not run. Where it cannot check, it says so and runs COMMAND,
    unless --strict.

    Example: torchdoctor preflight --gpus 2 -- python train.py
    """
    from torchdoctor.core.handover import split_command
    from torchdoctor.diagnose.node.job import Demand
    from torchdoctor.features.preflight.gate import Gate
    from torchdoctor.features.preflight.request import Job, check_usage, standard_input

    _, command = split_command(words)
    if "--" in words and not any(command[:1]):
        raise TorchDoctorError("there is no command after --; is a variable not set?")
    if all_nodes and node is not None:
        raise TorchDoctorError("--all-nodes checks a job's own nodes, so it cannot go with --node")
    options = replace(options, node=node)
    job = Job(
        command,
        Demand(gpus, devices, min_capability),
        tuple(require),
        probe,
        timeout,
        is_one_of_many=as_task,
        is_from_shell=True,
        input=standard_input(),
    )
    check_usage(options, job)
    gate = Gate(tuple(paths), options, job, tuple(words), all_nodes, warn_only, report_format, save)
    return gate.answer_as_task() if as_task else gate.run()


def trace(
    words: Annotated[Sequence[str], Unparsed("--", "-- COMMAND...")],
    save: Annotated[
        str | None, Option("--save", "Write a JSON report there, whatever the outcome.", "FILE")
    ] = None,
) -> int:
    """Run COMMAND, and explain its failure from what it loaded.

    The job's input, output, signals and exit status are its own. The report goes to stderr.

    Example: srun torchdoctor trace -- python train.py
    """
    from torchdoctor.core.handover import split_command
    from torchdoctor.features.trace.run import run_traced

    _, command = split_command(words)
    if not any(command[:1]):
        raise TorchDoctorError(
            "there is no command after --", "Example: torchdoctor trace -- python train.py"
        )
    return run_traced(command, save)


def audit(
    options: ModellingASite,
    folders: Annotated[
        Sequence[str],
        Argument("[FOLDER]...", "Where to look. With --sysroot, by default the whole image."),
    ] = (),
    node: NodeFile = None,
    depth: Annotated[
        int, Option("--depth", "How many levels to go down; 10 by default.", "N", parse_depth)
    ] = 10,
    jobs: Annotated[
        int | None,
        Option("--jobs", "Workers on a node. By default, one for each core.", "N", parse_jobs),
    ] = None,
    all_nodes: Annotated[
        bool, Option("--all-nodes", "Spread the checks over the nodes of the job.")
    ] = False,
    timeout: TimeoutForEach = 60,
    report_format: Annotated[
        Literal["text", "json", "csv"], Option("--format", "How to print it.")
    ] = "text",
    as_task: AsTask = False,
) -> int:
    """Find every torch below some folders, and say whose will break.

    Each is judged as its owner would meet it. It runs nothing and writes nothing, so it is safe
    as root.

    Example: torchdoctor audit /home /project --format csv > torch.csv
    """
    from torchdoctor import api
    from torchdoctor.features.audit.printing import print_audit
    from torchdoctor.output.progress import counting_progress

    if as_task:
        from torchdoctor.features.audit.all_nodes import answer_as_task

        return answer_as_task()
    with counting_progress() as progress:
        report = api.audit(
            folders,
            replace(options, node=node),
            depth=depth,
            jobs=jobs,
            timeout=timeout,
            all_nodes=all_nodes,
            progress=progress,
        )
    return print_audit(report, report_format)


def node(report_format: FormatOption = "text", timeout: Timeout = DEFAULT_SECONDS) -> int:
    """Print this machine's CPU, glibc, modules, GPUs and driver.

    Saved as JSON, these facts let `preflight --node` check an install from the login node.

    Example: srun --gpus=1 torchdoctor node --format json > gpu-node.json
    """
    from torchdoctor.features.preflight.node import print_node

    print_node(timeout, report_format)
    return 0


def diff(
    first: Annotated[str, Argument("A.json", "A saved report or node file.")],
    second: Annotated[str, Argument("B.json", "Another one.")],
    report_format: FormatOption = "text",
) -> int:
    """Compare two saved reports or node files.

    The differences that are most likely to be a cause come first.

    Example: torchdoctor diff laptop.json cluster.json
    """
    from torchdoctor.features.diff.compare import print_diff

    return print_diff(first, second, report_format)


def explain(
    rule: Annotated[
        str | None, Argument("[RULE]", "A rule's name, or an error message in quotes.")
    ] = None,
    log: Annotated[
        str | None, Option("--log", "A job's log, or - for standard input.", "FILE")
    ] = None,
    folders: RuleFolders = (),
    report_format: FormatOption = "text",
) -> int:
    """Explain a rule, or the errors in a job's log.

    With no RULE and no --log, it lists the rules.

    Example: torchdoctor explain --log slurm-123.out
    """
    from torchdoctor.features.explain import run

    return run.explain(rule, log, folders, report_format)


def setrpaths(words: Annotated[Sequence[str], Unparsed()]) -> int:
    """Do the job of setrpaths.sh, in a way that can be undone."""
    from torchdoctor.cli.setrpaths import parse_setrpaths
    from torchdoctor.features.setrpaths.edits import make_request
    from torchdoctor.features.setrpaths.render import setrpaths_lines
    from torchdoctor.features.setrpaths.run import set_rpaths
    from torchdoctor.output.progress import copy_progress

    options = parse_setrpaths(words)
    request = make_request(
        os.environ,
        add_paths=options.add_path,
        add_origin=options.add_origin,
        any_interpreter=options.any_interpreter,
        force=options.force,
    )
    with copy_progress() as progress:
        report = set_rpaths(options.path, request, options.engine, progress)
    show(setrpaths_lines(report, verbose=options.verbose))
    return 0
