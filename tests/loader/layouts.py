"""Seeded random layouts: graphs, tags, variables, symlinks, versions and bad candidates."""

import os
import random

from fixtures import mutate
from fixtures.builder import NO_SONAME
from tests.loader.lab import opening

NAMES = ["p", "q", "r", "s", "t"]
FOLDERS = ["a", "b", "c", "a/sub"]
SUBFOLDERS = ["tls", "x86_64", "haswell", "glibc-hwcaps/x86-64-v2", "glibc-hwcaps/x86-64-v3"]
ODD_ENTRIES = [
    *("", ".", "a", "b/", "plain", "loop", "/missing", "~"),
    *("$ORIGIN/..", "${ORIGIN}/sub", "$ORIGIN/../$LIB", "$ORIGIN/$PLATFORM", "$ORIGIN_x"),
]
ODD_FOLDERS = ["to-b", "to-sub/..", "to-sub/../../c", "plain", "loop", "a//", "c/."]


class Layout:
    def __init__(self, lab, seed):
        self.lab = lab
        self.random = random.Random(seed)
        self.chaos = self.random.choice([0.3, 1, 1, 2])  # calm layouts get deep into a load
        self.versioned = {name for name in NAMES if self.random.random() < 0.4}
        self.paths = []
        self.has_subfolders = False

    def sometimes(self, probability):
        return self.random.random() < probability * self.chaos

    def check(self):
        lab = self.lab
        for folder in FOLDERS:
            lab.file(f"{folder}/keep")
        lab.file("plain")
        for name, target in (("to-b", "b"), ("to-sub", lab / "a/sub"), ("loop", "loop")):
            lab.link(name, target)
        for name in NAMES:
            for folder in self.random.sample(FOLDERS, self.random.choice([1, 2, 2, 3])):
                below = "/" + self.random.choice(SUBFOLDERS) if self.sometimes(0.1) else ""
                self.has_subfolders |= bool(below)
                self.candidate(name, f"{folder}{below}/lib{name}.so")
        if lab.root:
            self.system_files()
        needs = [f"lib{name}.so" for name in NAMES if self.sometimes(0.06)]
        host = lab.host(needs=needs, **self.tags())
        if self.sometimes(0.1):
            host = lab.link("a/host", host)
        steps = [self.step() for _ in range(self.random.randint(1, 4))]
        cwd = lab / self.random.choice([".", ".", "a"])
        return lab.check(*steps, env=self.environment(), cwd=os.path.normpath(cwd), host=host)

    def candidate(self, name, path):
        lab = self.lab
        if self.paths and self.sometimes(0.1):
            (lab.folder / path).parent.mkdir(parents=True, exist_ok=True)
            self.random.choice([os.link, os.symlink])(self.random.choice(self.paths), lab / path)
        elif self.sometimes(0.1):
            self.spoil(self.library(name, path))
        else:
            self.paths.append(self.library(name, path))

    def library(self, name, path):
        others = self.random.sample(NAMES, self.random.choice([0, 1, 1, 2, 3]))
        others = sorted(set(others) - {name}, key=others.index)
        needs = [f"lib{other}.so" for other in others]
        references = sorted(self.reference(other) for other in others if self.random.random() < 0.6)
        if self.sometimes(0.08):
            stranger = self.random.choice(NAMES)
            references += [] if stranger in [name, *others] else [stranger]
        if needs and self.sometimes(0.05):
            needs.append(
                self.random.choice(["$ORIGIN/libp.so", "a/libq.so", self.lab / "b/libr.so"])
            )
        flags = []
        for option in ("now", "nodefaultlib", "nodlopen", "execstack"):
            flags += ["-z", option] if self.sometimes(0.15 if option == "now" else 0.02) else []
        if self.sometimes(0.05):
            filtee = self.random.choice(NAMES)
            flags += [self.random.choice(["--filter", "--auxiliary"]), f"lib{filtee}.so"]
        soname = self.random.choice([NO_SONAME, f"lib{self.random.choice(NAMES)}.so"])
        return self.lab.lib(
            path,
            soname=soname if self.sometimes(0.12) else None,
            needs=needs,
            flags=flags,
            **{self.random.choice(["calls", "calls", "reads", "weak"]): references},
            **self.definitions(name),
            **self.tags(),
        )

    def reference(self, name):
        if name in self.versioned and not self.sometimes(0.2):
            return f"lib{name}.so:{name}@{self.random.choice(['V1', 'V2'])}"
        return name

    def definitions(self, name):
        if self.sometimes(0.2):
            forms = self.random.choice([[], [""], ["@@V1"], ["@@V2"], ["@V1"], ["@V2"]])
            versions = self.random.choice([[], ["V1"], ["V1", "V2"]])
            return {"defines": [name + form for form in forms], "versions": versions}
        return {"defines": [f"{name}@V1", f"{name}@@V2"] if name in self.versioned else [name]}

    def spoil(self, path):
        lab = self.lab
        self.random.choice(
            [
                lambda: mutate.poke(path, 4, b"\1"),
                lambda: mutate.poke(path, 18, b"\x15"),
                lambda: mutate.poke(path, 7, b"\x09"),
                lambda: mutate.cut(path, self.random.choice([0, 30, 100])),
                lambda: mutate.drop_segment(path, mutate.PT_DYNAMIC),
                lambda: lab.file(path, "INPUT(-lother)\n" * 9),
                lambda: lab.link(path, "nowhere"),
                lambda: lab.link(path, path.name),
                lambda: (path.unlink(), path.mkdir()),
            ]
        )()

    def entries(self):
        entries = [self.lab / folder for folder in FOLDERS] + ["$ORIGIN", "$ORIGIN/../b"]
        entries = self.random.sample(entries, self.random.randint(1, len(entries)))
        while self.sometimes(0.25):
            odd = self.random.choice([*ODD_ENTRIES, *(self.lab / name for name in ODD_FOLDERS)])
            entries.insert(self.random.randint(0, len(entries)), odd)
        return entries

    def tags(self):
        names = self.random.choice([[], *[["rpath"]] * 4, *[["runpath"]] * 3, ["rpath", "runpath"]])
        return {name: "" if self.sometimes(0.03) else ":".join(self.entries()) for name in names}

    def system_files(self):
        lab = self.lab
        for name in NAMES:
            if self.random.random() < 0.3:
                self.library(name, lab.on_disk(f"{lab.glibc.system_folder}/lib{name}.so"))
        if self.random.random() < 0.6:
            folders = [lab / folder for folder in self.random.sample(FOLDERS, 2)]
            cache_format = self.random.choice(["new", "compat", "old"])
            if self.has_subfolders:
                cache_format = "new"  # ldconfig can crash writing those in the older formats
            lab.ldconfig(*folders, options=["-c", cache_format])
            if self.sometimes(0.2):
                self.spoil(self.paths.pop(self.random.randrange(len(self.paths))))

    def target(self):
        if not self.paths or self.random.random() < 0.2:
            return f"lib{self.random.choice(NAMES)}.so"
        path = self.random.choice(self.paths)
        return f"./{path.relative_to(self.lab.folder)}" if self.sometimes(0.1) else str(path)

    def step(self):
        return opening(self.target(), "".join(f for f in "lgd" if self.random.random() < 0.3))

    def environment(self):
        env = {}
        if self.random.random() < 0.5:
            env["LD_LIBRARY_PATH"] = self.random.choice(":::;").join(self.entries())
        if self.sometimes(0.12):
            env["LD_PRELOAD"] = self.target()
        if self.sometimes(0.08):
            env["LD_BIND_NOW"] = "1"
        return env
