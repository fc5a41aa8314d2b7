"""What to tell CMake, since a rebuild erases a patch."""

from torchdoctor.core.changes import EditElf
from torchdoctor.core.findings import Remedy
from torchdoctor.core.text import command
from torchdoctor.evidence.cmake import build_tree
from torchdoctor.repair.plan import Plan


def cmake_remedy(plan: Plan) -> Remedy | None:
    world = plan.world
    for change in plan.changes:
        tree = build_tree(world.view, change.path)
        if tree and isinstance(change, EditElf) and change.edit.search_path:
            old, new = world.store.open(change.path).linkage.search_path, change.edit.search_path
            added = [entry for entry in new.entries if entry not in old.entries] or new.entries
            settings = [f"-DCMAKE_BUILD_RPATH={';'.join(added)}"]
            if new.tag == "rpath":
                settings.append("-DCMAKE_EXE_LINKER_FLAGS=-Wl,--disable-new-dtags")
            text = "a rebuild erases the patch, so tell CMake too"
            return Remedy(text, command("cmake", *settings, tree.folder), is_additional=True)
    return None
