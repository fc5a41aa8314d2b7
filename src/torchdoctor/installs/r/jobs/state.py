"""An R's variables, libraries and folder, as its start-up sets them and its code changes them."""

import os
import re
from collections.abc import Iterable

from torchdoctor.core import limits
from torchdoctor.core.versions import natural_order
from torchdoctor.installs.model import Host
from torchdoctor.installs.r.jobs.acts import Session
from torchdoctor.installs.world import World
from torchdoctor.machine.local import with_home

_LONGEST_PLATFORM = 100
_BRACE = re.compile(r"\$?\{|\}")
_QUOTED = re.compile(r"""(["'])((?:\\\1|(?!\1).)*)\1?|\\(?=\\)|(\\)""")


class State:
    """One R, which begins as it is when it has read its Renviron files and no profile yet."""

    def __init__(self, world: World, host: Host | None, folder: str | None = None) -> None:
        self.view, self.folder = world.view, folder or world.view.cwd
        self.home, self.version = (host.home, host.version) if host else (None, None)
        self.origins: dict[str, str] = {}
        self.variables = dict(world.env)
        self.variables |= {n: v for n, v in (host.env if host else {}).items() if n[:3] == "LD_"}
        self.unknown_variables: set[str] = set()
        self.cut_profiles: list[str] = []
        self.is_interactive = False
        self.is_folder_known = True
        self.has_guessed_folder = False  # A relative path was used while the folder was unknown.
        self.may_have_written = False  # A file that is absent now may be there by then.
        self.work = 0  # What has been spent on texts and folders, in steps of the evaluator.
        self._text_room = limits.SHELL_BYTES  # A few lines of A=${A}${A} would fill any memory.
        self._session: Session | None = None
        if self.home:
            self.variables["R_HOME"] = self.home
            self.read_environ(f"{self.home}/etc/Renviron")
        self.read_environ(self._site_file("R_ENVIRON", "Renviron.site"))
        self.read_environ(self._user_file("R_ENVIRON_USER", ".Renviron"))
        self.libraries: list[str] = []
        self.site_libraries = self._listed("R_LIBS_SITE", "%S")
        own = self._listed("R_LIBS_USER", "%U")
        self.set_libraries([*self.variables.get("R_LIBS", "").split(":"), *own])

    @property
    def platform(self) -> str:
        """As in x86_64-pc-linux-gnu. With no R to ask, it is a pattern for any."""
        return self.variables.get("R_PLATFORM", "*")[:_LONGEST_PLATFORM]

    @property
    def short_version(self) -> str:
        """As in 4.5. With no R to ask, it is a pattern for any."""
        return ".".join(self.version.split(".")[:2]) if self.version else "*"

    def session(self) -> Session:
        """Gives the present state as a value."""
        libraries, last = tuple(self.libraries), self._session
        if last is None or (last.libraries, last.folder) != (libraries, self.folder):
            origins, cut = dict(self.origins), tuple(self.cut_profiles)
            last = Session(libraries, dict(self.variables), self.folder, origins, cut)
            self._session, self.work = last, self.work + len(self.variables)
        return last

    def site_profile(self) -> str | None:
        """Finds the profile that R would run first."""
        return self._site_file("R_PROFILE", "Rprofile.site")

    def user_profile(self) -> str | None:
        """Finds the profile that R would run next."""
        return self._user_file("R_PROFILE_USER", ".Rprofile")

    def path(self, text: str) -> str:
        """Makes a path absolute as R's functions on files do."""
        self.work += text.count("/")
        self.has_guessed_folder |= not (self.is_folder_known or text.startswith(("/", "~")))
        return self.view.absolute(os.path.join(self.folder, self.with_home(text)))

    def with_home(self, text: str) -> str:
        """Replaces a leading ~."""
        return with_home(self.variables, text)

    def glob(self, pattern: str) -> list[str]:
        """Lists what a pattern matches."""
        path = self.path(pattern)
        if self.view.exists(path):
            return [path]
        if not re.search(r"[*?[]", path):
            return []
        self.work += limits.LIST_ENTRIES
        return sorted(self.view.glob("/", path.strip("/")), key=natural_order)

    def set_variable(self, name: str, value: str | None, origin: str) -> None:
        """Sets a variable, or with None removes it."""
        self.unknown_variables.discard(name)
        if value is None:
            self.variables.pop(name, None)
        elif value != self.variables.get(name):
            self.variables[name], self.origins[name] = value, origin
        self._session = None

    def set_libraries(self, patterns: Iterable[str], with_site: bool = True) -> None:
        """Does what .libPaths(new) does."""
        wanted = [*patterns, *(self.site_libraries if with_site else ())]
        wanted = [p for p in dict.fromkeys(wanted) if 0 < len(p) < limits.PATH_BYTES]
        folders = [path for each in wanted[: limits.LIST_ENTRIES] for path in self.glob(each)]
        folders += [f"{self.home}/library"] if self.home else []
        self.libraries = self.view.distinct(filter(self.view.is_folder, folders))

    def find_package(self, name: str, libraries: Iterable[str] | None = None) -> str | None:
        """Finds the folder that a package would be loaded from."""
        folders = [
            f"{each}/{name}" for each in (self.libraries if libraries is None else libraries)
        ]
        self.work += len(folders)
        return next((f for f in folders if self.view.is_file(f"{f}/DESCRIPTION")), None)

    def with_percent_codes(self, text: str) -> str:
        """Expands the codes that R allows in R_LIBS_USER and R_LIBS_SITE."""
        platform, short = self.platform, self.short_version
        architecture, _, rest = platform.partition("-")
        codes = {"V": self.version or "*", "v": short, "p": platform, "a": architecture, "%": "%"}
        codes["o"] = rest.partition("-")[2] or "*"
        codes["U"] = self.with_home(f"~/R/{platform}-library/{short}")
        codes["S"] = f"{self.home}/site-library" if self.home else ""
        return re.sub("%(.)", lambda code: codes.get(code[1], code[0]), text, count=100)

    def read_environ(self, path: str | None) -> None:
        """Reads an Renviron file. It looks like a shell's, but has rules of its own."""
        text = (self.view.text(path) or "") if path else ""
        self.work += len(text)
        lines = (line.strip().partition("=") for line in text.splitlines())
        assignments = [(name, value) for name, is_set, value in lines if is_set and name[:1] != "#"]
        for name, written in assignments[: limits.LIST_ENTRIES]:
            if name and (value := self._substituted(written.strip())):
                self.set_variable(name.strip(), _QUOTED.sub(_unquoted, value), path or "")

    def _substituted(self, text: str) -> str:
        """Replaces each outermost ${...}. A result that is too long comes to nothing."""
        pieces, done, start, depth = [], 0, 0, 0
        for brace in _BRACE.finditer(text):
            if not depth and brace.group() == "${":
                start, depth = brace.start(), 1
            elif depth:
                depth += -1 if brace.group() == "}" else 1
                if not depth:
                    pieces += [text[done:start], self._term(text[start : brace.end()])]
                    done = brace.end()
        pieces.append(text[done:])
        if (length := sum(map(len, pieces))) > min(limits.VARIABLE_BYTES, self._text_room):
            return ""
        self._text_room -= length
        return "".join(pieces)

    def _term(self, text: str) -> str:
        """A default is expanded only if all of it is one ${...}."""
        for _ in range(limits.SHELL_DEPTH):
            if not (text.startswith("${") and text.endswith("}")):
                return text
            name, _, text = text[2:-1].strip().partition("-")
            value = self.variables.get(name.removesuffix(":"))
            if value or (value is not None and not name.endswith(":")):
                return value
        return ""

    def _site_file(self, variable: str, name: str) -> str | None:
        return self._first_file(variable, [f"{self.home}/etc/{name}"] if self.home else [])

    def _user_file(self, variable: str, name: str) -> str | None:
        return self._first_file(variable, [name, f"~/{name}"])

    def _first_file(self, variable: str, usual: list[str]) -> str | None:
        """A variable takes the place of the usual files, and one that is empty means none."""
        named = self.variables.get(variable)
        paths = map(self.path, usual if named is None else filter(None, [named]))
        return next(filter(self.view.is_file, paths), None)

    def _listed(self, variable: str, default: str) -> list[str]:
        value = self.with_percent_codes(self.variables.get(variable) or default)
        self.variables[variable] = value
        return [] if value == "NULL" else value.split(":")


def _unquoted(match: re.Match[str]) -> str:
    """Outside quotes a backslash is dropped, unless another one follows it."""
    quote, inside, dropped = match.groups()
    if quote:
        return inside.replace(f"\\{quote}", quote)
    return "" if dropped else match.group()
