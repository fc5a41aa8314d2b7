"""What is known of the machine that a process would run on."""

import os
import re
import resource

from torchdoctor.core.values import frozen
from torchdoctor.node.cpu import Cpu, read_cpu


@frozen
class Node:
    name: str
    kernel: str
    cpu: Cpu
    page_size: int
    address_space_limit: int | None  # `ulimit -v`, in bytes
    user: int
    group: int

    @property
    def kernel_version(self) -> tuple[int, ...]:
        return tuple(int(number) for number in re.findall(r"\d+", self.kernel)[:3])


def read_node() -> Node:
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
