"""One look at the files: the installs that were asked for, and how to examine them."""

from collections.abc import Sequence

from torchdoctor.checks.examine import Diagnosis, Inquiry, examine
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.values import frozen
from torchdoctor.installs import arguments, discover
from torchdoctor.installs.model import Install, World
from torchdoctor.installs.sessions import Earlier


@frozen
class Survey:
    """What it has read is never read again, so a write calls for a new one."""

    world: World
    inquiry: Inquiry
    paths: tuple[str, ...]  # those on the command line, made absolute
    installs: tuple[Install, ...]

    def diagnoses(self) -> list[Diagnosis]:
        return [examine(self.world, install, self.inquiry) for install in self.installs]


def survey(world: World, inquiry: Inquiry, paths: Sequence[str], verb: str) -> Survey:
    """`verb` is the command that error messages suggest."""
    check_rule_names(world, inquiry)
    absolute = tuple(arguments.resolve(world, path, verb) for path in paths)
    return Survey(world, inquiry, absolute, tuple(arguments.installs_named(world, absolute, verb)))


def check_rule_names(world: World, inquiry: Inquiry) -> None:
    for rule in sorted(inquiry.ignored.difference(world.rules.names)):
        from difflib import get_close_matches

        hints = [f"Did you mean {name}?" for name in get_close_matches(rule, world.rules.names, 1)]
        hints.append("To list the rules: torchdoctor explain")
        raise TorchDoctorError(f"there is no rule called {rule}", *hints)


def opened_earlier(world: World, path: str, is_global: bool, verb: str) -> Earlier:
    if "/" not in path and not world.view.find(path):
        return Earlier(path, is_global)  # a name for the loader to search for
    path = arguments.resolve(world, path, f"{verb} --after")
    if not world.view.is_folder(path):
        return Earlier(path, is_global)
    for install in discover.at_path(world, path):
        if install.kind != "plain":
            return Earlier(install, is_global)
    raise TorchDoctorError(f"--after takes a library or a torch install, and {path} is neither")
