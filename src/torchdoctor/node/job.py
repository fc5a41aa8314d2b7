"""What a job says of itself."""

from dataclasses import field

from torchdoctor.core.values import frozen
from torchdoctor.node.gpus import Demand


@frozen
class Job:
    command: tuple[str, ...] = ()
    demand: Demand = field(default_factory=Demand)
    required: tuple[str, ...] = ()
    probe: bool = False
    seconds: float = 30
    is_one_of_many: bool = False  # this is one node of an --all-nodes run
