"""From options to the world that they describe, and to a look at it."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torchdoctor.api.options import Options, Paths, as_arguments, earlier_files, texts
from torchdoctor.checks.examine import Diagnosis, Inquiry
from torchdoctor.checks.survey import Survey, opened_earlier, survey
from torchdoctor.core.disk import Disk
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.rules import Rules
from torchdoctor.elf.file import ElfStore
from torchdoctor.installs.model import World
from torchdoctor.installs.sessions import Hosting
from torchdoctor.loader.settings import System
from torchdoctor.node.facts import read_node
from torchdoctor.repair import automatic

if TYPE_CHECKING:
    from torchdoctor.node.saved import SavedNode


def take_survey(
    paths: Paths, options: Options, verb: str, saved: "SavedNode | None" = None
) -> Survey:
    if options.node is not None and saved is None:
        raise TorchDoctorError(f"only scan and preflight take a saved node, and {verb} does not")
    world = make_world(options, saved)
    return survey(world, make_inquiry(world, options, verb), texts(paths), verb)


def make_inquiry(world: World, options: Options, verb: str) -> Inquiry:
    earlier = [opened_earlier(world, *opened, verb) for opened in earlier_files(options)]
    hosting = Hosting(None if options.host is None else os.fspath(options.host), tuple(earlier))
    return Inquiry(hosting, frozenset(options.ignore), as_arguments(options))


def advised(diagnoses: Sequence[Diagnosis], look: Survey) -> tuple[Diagnosis, ...]:
    return tuple(automatic.with_advice(diagnosis, look.inquiry) for diagnosis in diagnoses)


def make_world(options: Options, saved: "SavedNode | None" = None) -> World:
    def adjusted(env: Mapping[str, str]) -> dict[str, str]:
        return {**{name: env[name] for name in env if name not in options.unset}, **options.env}

    env = adjusted(os.environ)
    rules = Rules(texts(options.rules), env)
    if options.env_from is not None:
        from torchdoctor.node import variables
        from torchdoctor.node.documents import read_document, recorded_variables

        recorded = recorded_variables(read_document(os.fspath(options.env_from)))
        env = adjusted(variables.replaced(os.environ, recorded, rules))
    disk = Disk(None if options.sysroot is None else os.fspath(options.sysroot))
    return World(System(ElfStore(FileView(disk)), saved.node if saved else read_node()), env, rules)


def saved_node(options: Options) -> "SavedNode | None":
    if options.node is None:
        return None
    from torchdoctor.node.saved import read_saved_node

    return read_saved_node(os.fspath(options.node))
