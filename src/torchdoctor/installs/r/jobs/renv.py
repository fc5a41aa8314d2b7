"""Works out the libraries that renv gives a project, as its activate.R and `load` do."""

import hashlib
import json
import os
import re

from torchdoctor.core.versions import numbers
from torchdoctor.installs.r.jobs.state import State
from torchdoctor.machine.local import os_release
from torchdoctor.packages.r import description

_SWITCHES = ("RENV_CONFIG_AUTOLOADER_ENABLED", "RENV_AUTOLOADER_ENABLED", "RENV_ACTIVATE_PROJECT")
_RELEASE_FIELDS = ("UBUNTU_CODENAME", "VERSION_CODENAME", "VERSION_ID", "BUILD_ID")


def is_autoloader(path: str, text: str) -> bool:
    """Tells whether a file is the script that renv puts in a project."""
    is_in_place = path.endswith("/renv/activate.R")
    return is_in_place or (path.endswith("/activate.R") and "renv_bootstrap" in text)


def is_enabled(state: State) -> bool:
    """Tells whether that script goes on to load the project."""
    variables = state.variables
    if "R_LIBS" in variables and "R_CMD" in variables:
        return False
    return _is_true(next((variables[name] for name in _SWITCHES if name in variables), "true"))


def is_configured(state: State, setting: str, default: bool) -> bool:
    """Reads a setting such as USER_PROFILE from its variable."""
    return _is_true(state.variables.get(f"RENV_CONFIG_{setting}", str(default)))


def load(state: State, project: str, origin: str) -> None:
    """Sets the variables and libraries of a project."""
    variables, project = state.variables, state.view.real(project)
    users = variables.get("RENV_DEFAULT_R_LIBS_USER") or variables.get("R_LIBS_USER", "")
    environs = [f"{variables.get('RENV_PATHS_ROOT') or _cache(state)}/.Renviron"]
    if is_configured(state, "USER_ENVIRON", True):
        environs.append(variables.get("R_ENVIRON_USER", "~/.Renviron"))
    for path in filter(None, [*environs, f"{project}/.Renviron"]):
        state.read_environ(state.path(path))
    folder = os.path.join(project, state.with_home(variables.get("RENV_PATHS_RENV", "renv")))
    chosen = (state.view.text(f"{folder}/profile") or "").partition("\n")[0]
    profile = variables.get("RENV_PROFILE") or chosen
    below = [] if profile in ("", "default") else ["profiles", profile, "renv"]
    own = _library(state, _root(state, project, folder, below))
    libraries = [own, *_external(state, "/".join([folder, *below]))]
    libraries += users.split(":") if is_configured(state, "USER_LIBRARY", False) else []
    state.set_variable("RENV_PROJECT", project, origin)
    state.set_variable("RENV_DEFAULT_R_LIBS_USER", users, origin)
    state.set_variable("R_LIBS_USER", ":".join(libraries), origin)
    state.site_libraries = []
    state.set_libraries(libraries)


def _is_true(text: str) -> bool:
    return text.lower() in ("true", "t", "1")


def _cache(state: State) -> str:
    named = state.variables.get("R_USER_CACHE_DIR") or state.variables.get("XDG_CACHE_HOME")
    return f"{named or '~/.cache'}/R/renv"


def _root(state: State, project: str, folder: str, profile: list[str]) -> str:
    """A package's library is kept outside of it, so that R CMD build need not copy that."""
    variables, fields = state.variables, description(state.view, project)
    if "RENV_PATHS_LIBRARY" in variables:
        return "/".join([variables["RENV_PATHS_LIBRARY"], *profile])
    kind = fields.get("Type", "package" if "Package" in fields else "").lower()
    usual = f"{_cache(state)}/library" if kind == "package" else None
    if (shared := variables.get("RENV_PATHS_LIBRARY_ROOT", usual)) is None:
        return "/".join([folder, *profile, "library"])
    name = os.path.basename(project)
    if not _is_true(variables.get("RENV_PATHS_LIBRARY_ROOT_ASIS", "")):
        digest = hashlib.md5(os.fsencode(f"{project}\n"), usedforsecurity=False).hexdigest()
        name += f"-{digest[:8]}"
    return "/".join([shared, *profile, name])


def _library(state: State, root: str) -> str:
    ending = f"R-{state.short_version}/{state.platform}"
    if (prefix := state.variables.get("RENV_PATHS_PREFIX")) is not None:
        return state.path(f"{root}/{prefix}/{ending}")
    plain, by_system = (state.path(f"{root}/{p}/{ending}") for p in ("", _system(state)))
    if (automatic := state.variables.get("RENV_PATHS_PREFIX_AUTO")) is not None:
        return by_system if _is_true(automatic) else plain
    if state.platform == "*":  # With no R to ask, any system's library will do.
        return next(iter(state.glob(f"{root}/*/{ending}")), plain)
    # From R 4.4 the system's name comes first, unless the project's renv is older than that rule.
    is_new = numbers(state.version or "")[:2] >= (4, 4)
    return by_system if is_new and (state.glob(by_system) or not state.glob(plain)) else plain


def _system(state: State) -> str:
    fields = os_release(state.view)
    release = next(filter(None, map(fields.get, _RELEASE_FIELDS)), "unknown")
    return f"linux-{fields.get('ID') or fields.get('ID_LIKE') or 'unknown'}-{release}"


def _external(state: State, folder: str) -> list[str]:
    """Lists the further libraries that the project's settings and a variable name."""
    try:
        listed = json.loads(state.view.text(f"{folder}/settings.json") or "")["external.libraries"]
    except (ValueError, LookupError, TypeError, RecursionError):
        older = state.view.text(f"{folder}/settings.dcf") or ""
        listed = ",".join(re.findall(r"(?m)^external\.libraries:(.*)", older)).split(",")
    entries = [e for e in (listed if isinstance(listed, list) else [listed]) if isinstance(e, str)]
    entries += re.split("[:;,]", state.variables.get("RENV_CONFIG_EXTERNAL_LIBRARIES", ""))
    return [state.with_percent_codes(entry.strip()) for entry in entries if entry.strip()]
