"""What every cpu-unsupported finding says of the CPU, and what to do."""

from torchdoctor.checks.node.job import JobOnNode
from torchdoctor.core.findings import Evidence, Remedy
from torchdoctor.core.text import command, listing
from torchdoctor.node.cpu import Cpu


def cpu_evidence(cpu: Cpu) -> Evidence:
    level = f" (x86-64-v{cpu.x86_level})" if cpu.x86_level else ""
    return Evidence("CPU", f"{cpu.model or cpu.machine}{level}")


def cpu_remedies(job: JobOnNode, packages: list[str], what: str) -> list[Remedy]:
    """`packages` are the extensions to rebuild; `what` is named when there are none."""
    cpu = job.diagnosis.world.system.node.cpu
    level = min(cpu.x86_level, 3)  # a higher one gains little, and other nodes may lack it
    option = f"-march=x86-64-v{level}" if level > 1 else "no -march option"
    if packages and job.install.kind == "r-torch":
        names = ", ".join(f'"{name}"' for name in packages if name.replace(".", "").isalnum())
        # Installing the torch package again deletes the libraries that it had downloaded.
        download = "; torch::install_torch()" if "torch" in packages else ""
        line = command("Rscript", "-e", f"install.packages(c({names})){download}")
        flags = f"-O2 {option}" if level > 1 else "-O2"
        variables = "CFLAGS CXXFLAGS CXX11FLAGS CXX14FLAGS CXX17FLAGS CXX20FLAGS"
        settings = f"printf '%s = {flags}\\n' {variables}"
        text = f"build {listing(packages)} again, for any CPU of this age or newer"
        rebuild = Remedy(text, f'm=$(mktemp) && {settings} >"$m" && R_MAKEVARS_USER="$m" {line}')
    else:
        rebuild = Remedy(f"build {listing(packages) or what} again, with {option}")
    text = "ask for a newer CPU with `#SBATCH --constraint`; to list the nodes' features"
    return [rebuild, Remedy(text, "sinfo -o '%P %f'")]
