"""The first two lines of a report: what was found and its verdict, and for which host."""

from collections.abc import Iterator

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.text import count, listing
from torchdoctor.report.terminal import Line
from torchdoctor.report.wrapping import Prose

KIND_NAMES = {"r-torch": "R torch", "python-torch": "PyTorch", "libtorch": "LibTorch"}
_GOOD, _BAD, _UNKNOWN = "bold green", "bold red", "bold"


def headline(diagnosis: Diagnosis, is_forecast: bool) -> Iterator[Line]:
    will = "would then" if is_forecast else "will"
    verdict, style = _verdict(diagnosis, will)
    yield Prose(_title(diagnosis), (f" {verdict}", style), ".")
    if diagnosis.sessions:
        yield Prose(_context(diagnosis))


def _verdict(diagnosis: Diagnosis, will: str) -> tuple[str, str]:
    install, sessions = diagnosis.install, diagnosis.sessions
    verb = "start" if _is_one_program(diagnosis) else "load"
    failing = [session for session in sessions if session.failing_roles]
    only_extensions = all(session.failing_roles == {"extension"} for session in failing)
    if not diagnosis.errors:
        if not any(session.process for session in sessions):
            return "was not checked", _UNKNOWN
        return (
            (f"{will} {verb}", _GOOD) if only_extensions else ("has no error to report", _UNKNOWN)
        )
    if 0 < len(failing) < len(sessions):
        return f"has {len(failing)} that {will} not load", _BAD
    if not (failing and only_extensions):
        return f"{will} not {verb}", _BAD
    steps = (step for step in failing[0].steps if step.role == "extension" and not step.load.ok)
    broken = listing(list(dict.fromkeys(step.label for step in steps)))
    if install.kind == "r-torch":
        return f"needs {broken}, which {will} not load", _BAD
    return f"{will} load, but {broken} {will} not", _BAD


def _is_one_program(diagnosis: Diagnosis) -> bool:
    sessions = diagnosis.sessions
    elf = diagnosis.world.store.find(sessions[0].target) if len(sessions) == 1 else None
    return diagnosis.install.is_program or bool(elf and elf.is_program)


def _title(diagnosis: Diagnosis) -> str:
    install, files = diagnosis.install, len(diagnosis.sessions)
    with_files = f", with {count(files, 'file')}," if files > 1 else ""
    if install.kind == "plain":
        return diagnosis.sessions[0].target if files == 1 else install.root + with_files
    name = " ".join(filter(None, [KIND_NAMES[install.kind], install.version]))
    if details := ", ".join(_details(diagnosis)):
        name += f" ({details})"
    if install.is_program:
        return f"{install.main}, which uses {name},"
    return f"{name} in {install.root}{with_files}"


def _details(diagnosis: Diagnosis) -> Iterator[str]:
    install = diagnosis.install
    libtorch = install.libtorch if install.kind == "r-torch" else None
    versions = {"LibTorch": libtorch, "CUDA": install.cuda, "ROCm": install.rocm}
    yield from (f"{name} {version}" for name, version in versions.items() if version)
    if diagnosis.cxx11_abi is not None:
        yield "C++11 ABI" if diagnosis.cxx11_abi else "pre-C++11 ABI"


def _context(diagnosis: Diagnosis) -> str:
    session = diagnosis.sessions[0]
    host, process = session.host, session.process
    if host:
        who = (
            "without starting it"
            if host.path == session.target
            else f"for {host.label} ({host.path})"
        )
    else:
        who = f"{'each file ' if diagnosis.sessions[1:] else ''}as a program of its own"
    site = f" on {diagnosis.site}" if diagnosis.site else ""
    glibc = f", glibc {process.settings.build.release_text}" if process else ""
    return f"Checked {who}{site}{glibc}."
