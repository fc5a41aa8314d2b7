"""Reads the facts of the machine that torchdoctor is running on."""

import os
import pwd
import re
import resource
import sys
from collections.abc import Mapping

from torchdoctor.core.errors import raise_if_system_failure
from torchdoctor.fs.view import FileView
from torchdoctor.machine.facts import Cpu, Invocation, Node

_FIRST_PROCESSOR_BYTES = 16384


def read_node() -> Node:
    """Describes this machine, with the limits and the user of this process."""
    system = os.uname()
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return Node(
        name=system.nodename,
        kernel=system.release,
        cpu=read_cpu(),
        page_size=resource.getpagesize(),
        address_space_limit=None if limit == resource.RLIM_INFINITY else limit,
        user=os.getuid(),
        group=os.getgid(),
    )


def read_cpu() -> Cpu:
    """Describes the first processor. Where there is no /proc, it has no flags."""
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
            return parse_cpuinfo(file.readlines(_FIRST_PROCESSOR_BYTES))
    except OSError as error:
        raise_if_system_failure(error)  # A CPU with no flags would be too old for any library.
        return parse_cpuinfo([])


def parse_cpuinfo(lines: list[str]) -> Cpu:
    """Takes the first value of each field, under x86's names or ARM's."""
    fields: dict[str, str] = {}
    for name, _, value in (line.partition(":") for line in lines):
        fields.setdefault(name.strip(), value.strip())
    flags = frozenset(fields.get("flags", fields.get("Features", "")).split())
    return Cpu(os.uname().machine, fields.get("vendor_id", ""), fields.get("model name", ""), flags)


def operating_system(view: FileView) -> str | None:
    """Gives the system's own name for itself, which help desks ask for."""
    return os_release(view).get("PRETTY_NAME") or None


def os_release(view: FileView) -> dict[str, str]:
    """Reads the fields in which the system describes itself."""
    text = view.text("/etc/os-release") or view.text("/usr/lib/os-release") or ""
    fields = re.findall(r"(?m)^(\w+)=(.{0,200})", text)
    return {name: value.strip().strip("\"'") for name, value in fields}


def with_home(env: Mapping[str, str], path: str) -> str:
    """Replaces a leading ~. Where HOME is unset, R, Python and bash all take the account's home."""
    if path != "~" and not path.startswith("~/"):
        return path
    if "HOME" in env:
        return env["HOME"] + path[1:] or "/"
    return account.pw_dir + path[1:] if (account := _account()) else path


def python_user_base(env: Mapping[str, str]) -> str:
    """Gives the prefix that `pip install --user` writes to."""
    return env.get("PYTHONUSERBASE") or with_home(env, "~/.local")


def read_invocation(*environments: Mapping[str, str]) -> Invocation:
    """Describes this process's command and user, for a ticket that quotes these environments."""
    names = [os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SLURM_JOB_USER")]
    account_home = None
    if account := _account():
        names.append(account.pw_name)
        account_home = account.pw_dir
    own, recorded = os.environ.get("HOME", ""), [env.get("HOME", "") for env in environments]
    homes = (home for home in (own, account_home, *recorded) if home and home.startswith("/"))
    return Invocation(
        arguments=tuple(sys.argv[1:]),
        python_version=sys.version.split()[0],
        user_names=tuple(names),
        home=own,
        account_home=account_home,
        recorded_homes=tuple(recorded),
        real_paths={home: os.path.realpath(home) for home in homes},
    )


def _account() -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(os.getuid())
    except KeyError:  # A container may have no entry for its user.
        return None
