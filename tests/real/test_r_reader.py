"""The reader of R code and of R's start-up files, with real R as the judge. No torch is needed."""

import os
from pathlib import Path

import pytest

from tests.r_trees import SPELL_IN_R, spell_file
from tests.support import bed, execute
from torchdoctor.core.findings import Skipped
from torchdoctor.core.options import Options
from torchdoctor.installs.launch.command import follow_command
from torchdoctor.installs.r.jobs.acts import LoadPackage
from torchdoctor.installs.r.jobs.run import follow
from torchdoctor.installs.world import make_world
from torchdoctor.machine.local import with_home

pytestmark = pytest.mark.real

SHOWN = ("TORCH_HOME", "TORCH_A", "TORCH_B", "R_LIBS_USER")
REPORT = f'library(splines); cat("", .libPaths(), Sys.getenv(c{SHOWN}, "-"), "", sep = "\\n=")'

ODD_SYNTAX = r"""
x <- r"(a "quoted" \ # part)"; y <- R'---[ ]' ]--' ]---'; z <- r"{library(no)}"
`odd name` <- '\x41\101\xff'; '\u00e9\U{1F600}\n\'\\'; "f"(1); x$"a"; x@b; `a\`b`
-2^-2; -a:b; !a == b && c || d; a %in% b:c * -d; ~ a + b | c; a ** b ^ c
a = b <- c -> d; 1 ->> e; f(a = , , b, "c" = 1, NULL = 2, d := 3); ?x; a ? b
x[[1]][[y[2]]]; x[, ]; x[]; f()(); a::b$c(1); (a = 1)
0x1Fp2; 0xAL; 1e-3L; .5; 5.; 1i; ..1; ...; NA_character_; Inf; .a.1_
if (a) b else if (c) d else e
{ if (a) b
  # between
  else c; }
f(if (a) b
  else c, function(x, y = 2, ...) x
  + y)
for (i in 1:2) while (TRUE) repeat { next; break }
g <- \(x) x + 1
x |> f(1) |> g(y = _) %>%
  h()
a <-
  # a comment with a " in it
  b
a
(b)
function(x)
  x = 2
a < -b; a<-b; é <- 1
"""
NOT_R = ("f(", "a b", "'open", "r'(open", "if (a) b\nelse c", "x[[1]", "a %b", "function(1) 2", ")")


def test_the_parser_makes_the_trees_that_r_makes(build):
    roots = (bed("r-packages"), Path("/usr/share/R"))
    files = [path for root in roots for path in root.rglob("*.R")]
    files += bed("r-packages").rglob("NAMESPACE")
    files += (build.file(f"{n}.R", text) for n, text in enumerate([ODD_SYNTAX, *NOT_R]))
    names = build.file("names", "".join(f"{path}\n" for path in files))
    script = build.file("spell.R", SPELL_IN_R.replace('"stdin"', f'"{names}"'))
    trees = execute("Rscript", script, env={"LANG": "C.UTF-8"}).stdout.splitlines()
    assert len(trees) == len(files) > 200
    assert trees[-len(NOT_R) - 1] != "error"
    assert [path for path, tree in zip(files, trees, strict=True) if spell_file(path) != tree] == []


@pytest.mark.parametrize("variables", [{}, {"HOME": ""}, {"HOME": "/a"}])
def test_a_tilde_is_expanded_as_in_r_with_or_without_a_home(variables):
    settings = (f"{name}={value}" for name, value in variables.items())
    real = execute("env", "-u", "HOME", *settings, "Rscript", "-e", 'cat(path.expand("~/x"))')
    assert real.stdout == with_home(variables, "~/x")


class Both:
    """Runs a command in R, and follows it in the model."""

    def __init__(self, r_stack, monkeypatch):
        self.stack, self.build, self.env = r_stack, r_stack.build, r_stack.shell.env
        self._monkeypatch = monkeypatch
        for name in ("a", "b", "c", "home/lib", "v1", "v2", "sub/lib"):
            self.build.file(f"{name}/.keep", "")

    def acts(self, *command, cwd="."):
        with self._monkeypatch.context() as patch:
            patch.chdir(self.build.folder / cwd)
            patch.setattr(os, "environ", {name: str(value) for name, value in self.env.items()})
            launch = follow_command(make_world(Options()), command)
        return follow(launch.world, launch.host, launch.job).acts

    def run(self, *command, cwd="."):
        return execute(*command, env=self.env, cwd=self.build.folder / cwd)

    def agree(self, code="", command=("Rscript", "job.R"), cwd="."):
        """Gives the libraries and variables after some code, once R has confirmed them."""
        self.build.file(f"{cwd}/job.R", f"{code}\n{REPORT}\n")
        acts = self.acts(*command, cwd=cwd)
        result = self.run(*command, cwd=cwd)
        batch = self.build.folder / cwd / "job.Rout"
        output = batch.read_text() if "BATCH" in command else result.stdout
        assert result.returncode == 0, (code, result.stderr, output)
        real = [line[1:] for line in output.splitlines() if line.startswith("=")][:-1]
        # renv puts a folder of links in the place of R's own library.
        real = [each for each in real if "/sandbox/" not in each]
        (act,) = (each for each in acts if getattr(each, "name", "") == "splines")
        assert not [each for each in acts if isinstance(each, Skipped)], code
        assert act.occasion.certainty == "certain", code
        libraries = [os.path.realpath(each) for each in act.session.libraries]
        libraries = libraries[:-1] if "/sandbox/" in output else libraries
        assert [*libraries, *(act.session.variables.get(n, "-") for n in SHOWN)] == real, code
        return real


@pytest.fixture
def both(r_stack, monkeypatch):
    return Both(r_stack, monkeypatch)


FOLLOWED = (
    '.libPaths("a")',
    '.libPaths(c("b", "absent", .libPaths(), "a")); .libPaths(c("c", .libPaths()))',
    '.libPaths("~/lib", include.site = FALSE)',
    '.libPaths(new = "v*")',
    'base::.libPaths(r"(a)") # .libPaths("b")\nx <- ".libPaths(\'c\')"',
    'lib = file.path(Sys.getenv("HOME"), "lib"); lib -> chosen; `.libPaths`(chosen)',
    '.libPaths(paste0("v", 1))',
    '.libPaths(sprintf("%s/%s", getwd(), c("b", "a")))',
    '.libPaths(strsplit("b:a", ":")[[1]]); .libPaths(.libPaths()[2])',
    '.libPaths(rev(unlist(strsplit(Sys.getenv("NONE", "a:c"), ":"))))',
    'if (dir.exists("absent")) .libPaths("a") else if (!interactive()) .libPaths("b")',
    'if (nzchar(Sys.getenv("NONE")) || .Platform$OS.type != "unix") .libPaths("a")',
    'if (Sys.info()[["sysname"]] == "Linux" && R.version$major == "4") .libPaths("c")',
    'use <- function(p = "b", ...) { .libPaths(c(p, ...)); return(1); .libPaths("c") }; use(, "a")',
    'never <- function() .libPaths("a"); lazy <- function(x, y) y; lazy(y = .libPaths("b"))',
    'for (d in c("a", "b", "c")) { if (d == "b") next; .libPaths(c(d, .libPaths())) }',
    'for (d in c("absent", "b", "c")) if (file.exists(d)) { .libPaths(d); break }',
    'invisible(lapply(c("a", "b"), function(d) .libPaths(c(d, .libPaths()))))',
    'do.call(".libPaths", list("a")); do.call(Sys.setenv, list(TORCH_A = "1"))',
    'set <- .libPaths; set("b"); get("Sys.setenv")(TORCH_B = 2)',
    'x <- "a"; local({ x <- "b" }); f <- function() x <<- c(x, "c"); f(); .libPaths(x)',
    '"a" |> .libPaths(); try(Sys.setenv(TORCH_A = TRUE)); tryCatch(1, finally = setwd("sub"))',
    'try(source("absent.R"), silent = TRUE); try({ stop("no"); .libPaths("a") }, silent = TRUE)',
    'setwd("sub"); .libPaths("lib")',
    'source("sub/set.R", chdir = TRUE); .libPaths(c("a", .libPaths()))',
    'source("sub/define.R"); choose("b")',
    'eval(parse(text = ".libPaths(\'a\')")); eval(quote(Sys.setenv(TORCH_A = "x")))',
    'assign(".lib.loc", c(normalizePath("a"), .Library), envir = environment(.libPaths))',
    'Sys.setenv(TORCH_HOME = "~/h", "TORCH_A" = 1); Sys.unsetenv("TORCH_A")',
    'Sys.setenv(R_LIBS_USER = "a"); Sys.setenv(OMP_NUM_THREADS = sample(2, 1))',
    'readRenviron("sub/more"); .libPaths(Sys.getenv("TORCH_A"))',
    'p <- c("stats", "tools"); p <- p[!p %in% installed.packages()[, "Package"]]\n'
    "if (length(p)) install.packages(p)",
    'system("hostname"); if (length(commandArgs(TRUE)) > 3) stop("usage")',
    'source <- "data"; c <- 1; .libPaths(c("a"))',
)


def test_code_that_chooses_libraries_and_variables_is_followed(both):
    both.build.file("sub/set.R", '.libPaths("lib")\r\n')
    both.build.file("sub/define.R", "choose <- function(d) suppressWarnings(.libPaths(d))")
    both.build.file("sub/more", "TORCH_A=${NONE-b}\n")
    outcomes = {tuple(both.agree(code)) for code in FOLLOWED}
    assert len(outcomes) > 15


# Each of these really puts the library `a` first.
NOT_FOLLOWED = (
    '.libPaths(tolower("A"))',
    'if (runif(1) < 2) .libPaths("a")',
    'd <- "b"; if (runif(1) < 2) d <- "a"; .libPaths(d)',
    'd <- "b"; d[1] <- "a"; .libPaths(d)',
    'd <- "b"; assign("d", "a"); .libPaths(d)',
    'd <- "b"; list2env(list(d = "a"), globalenv()); .libPaths(d)',
    'i <- 0; while (i < 2) { if (i == 1) .libPaths("a"); i <- i + 1 }',
    'd <- "a"; for (i in c(1, 2)) { if (runif(1) < 2) break; d <- "b" }; .libPaths(d)',
    'f <- function() { if (runif(1) < 2) return("a"); "b" }; .libPaths(f())',
    'f <- function(n) if (n == 1) f(2) else .libPaths("a"); f(1)',
    'tools <- list(set = function() .libPaths("a")); tools$set()',
    'tools <- new.env(); tools$set <- function() .libPaths("a"); tools$set()',
    'if (runif(1) < 2) f <- function() .libPaths("a") else f <- function() 1; f()',
    'Map(.libPaths, "a")',
    'Reduce(function(x, y) .libPaths(y), c("b", "a"))',
    'switch(tolower("X"), x = .libPaths("a"), 1)',
    'tryCatch(log(-1), warning = function(w) .libPaths("a"))',
    '.libPaths("a"); try({ log("x"); .libPaths("b") }, silent = TRUE)',
    'eval(call(".libPaths", "a"))',
    'source(tolower("SET.r"))',
    'writeLines(".libPaths(\'a\')", "made.R"); source("made.R")',
    'dir.create("new"); if (dir.exists("new")) .libPaths("a")',
    'setwd(tolower("SUB")); .libPaths("../a")',
    'Sys.setenv(X = tolower("A")); .libPaths(Sys.getenv("X"))',
    'e <- environment(.libPaths); e$.lib.loc <- c(normalizePath("a"), .Library)',
    'f <- function() { on.exit(.libPaths("a")); 1 }; f()',
    'do.call(paste0(".lib", toupper("p"), "aths"), list("a"))',
)


@pytest.mark.parametrize("r_stack", ["debian"], indirect=True)
def test_any_other_change_is_doubt(both):
    both.build.file("set.r", '.libPaths("a")')
    for code in NOT_FOLLOWED:
        both.build.file("job.R", f"{code}\n{REPORT}\n")
        *earlier, act = both.acts("Rscript", "job.R")
        assert any(isinstance(each, Skipped) for each in earlier), code
        assert (act.name, act.occasion.certainty) == ("splines", "unknown"), code
        assert f"\n={both.build.folder}/a\n" in both.run("Rscript", "job.R").stdout, code


CERTAINTY = {
    "certain": (
        "library(absent)",
        'suppressPackageStartupMessages(library("absent", quietly = TRUE))',
        'p <- "absent"; library(p, char = TRUE)',
        'for (p in c("stats", "absent")) library(p, character.only = TRUE)',
        'sapply(c("stats", "absent"), library, character.only = TRUE)',
        'loadNamespace("absent")',
        "x <- absent::f(1)$y",
        "print(absent:::f())",
        "main <- function() { library(absent) }; if (sys.nframe() == 0L) main()",
        "stopifnot(require(absent))",
        'if (!requireNamespace("absent")) { message("no"); quit(status = 1) }',
        'require(absent) || stop("no")',
        'if (require(absent)) 1 else stop("no")',
        'tryCatch(library(absent), error = function(e) stop("no"))',
        "tryCatch(library(absent), finally = print(1))",
        'if (length(commandArgs()) < 1) stop("usage") else library(absent)',
        "quietly <- function(...) suppressMessages(library(...)); quietly(absent)",
    ),
    "likely": (
        "require(absent)",
        "if (runif(1) < 2) quit(); library(absent)",
        "f <- function() { if (runif(1) < 2) return(); library(absent) }; f()",
        "options(error = function() NULL)\nlibrary(absent)\n1",
        "ifelse(TRUE, 1, absent::f())",
        "for (i in seq_len(0)) library(absent)",
    ),
    "possible": (
        "try(library(absent))",
        "tryCatch(absent::f(), error = function(e) NULL)",
        "safely <- function(code) try(code); safely(library(absent))",
        'ok <- requireNamespace("absent")',
        "if (require(absent)) 1",
        'if (!(require(absent) || require(stats))) stop("no")',
        'ready <- function() { requireNamespace("absent"); TRUE }; if (!ready()) stop("no")',
        "if (runif(1) > 2) library(absent)",
        "f <- function() library(absent)",
        "f <- function(x) 1; f(library(absent))",
        "x <- quote(absent::f()); y ~ absent::f()",
        "quit(); library(absent)",
    ),
    None: (
        "if (FALSE) library(absent)",
        '# library(absent)\n"library(absent)"; r"("; library(absent); ")"',
        "library <- function(x) 1; library(absent)",
        "library(help = stats); absent <- 1",
    ),
}


@pytest.mark.parametrize("r_stack", ["debian"], indirect=True)
@pytest.mark.parametrize("certainty", CERTAINTY)
def test_only_a_load_that_ends_the_job_is_certain(both, certainty):
    for code in CERTAINTY[certainty]:
        both.build.file("job.R", f"{code}\n")
        acts = [each for each in both.acts("Rscript", "job.R") if isinstance(each, LoadPackage)]
        found = [each.occasion.certainty for each in acts if each.name == "absent"]
        assert found == ([certainty] if certainty else []), code
        assert bool(both.run("Rscript", "job.R").returncode) == (certainty == "certain"), code


COMMANDS = (
    "Rscript job.R --vanilla",
    "Rscript --vanilla job.R",
    "Rscript --no-environ job.R",
    "Rscript --no-site-file --verbose job.R",
    "Rscript --no-init-file job.R -e 1",
    "R -s -f job.R --args --vanilla",
    "R --no-echo --no-init-file --file=job.R",
    "R CMD BATCH --no-save job.R",
    "R CMD BATCH --vanilla job.R job.Rout",
    "R --no-site-file CMD BATCH --no-save job.R",
)


def test_start_up_files_are_read_in_rs_order_and_with_its_options(both):
    file = both.build.file
    add = (
        '.libPaths(c("{}", .libPaths())); Sys.setenv(TORCH_B = paste(Sys.getenv("TORCH_B"), {}))\n'
    )
    both.env["R_ENVIRON"] = file("site.env", "TORCH_A=site\nR_LIBS=v1\n")
    both.env["R_PROFILE"] = file("site.R", add.format("a", 1))
    file("home/.Renviron", "TORCH_A=${TORCH_A}-home\nR_LIBS_USER=~/lib:~/R/%p/%v\n")
    file("home/.Rprofile", f".First <- function() {{ {add.format('c', 3)} }}\n{add.format('b', 2)}")
    outcomes = {tuple(both.agree(command=line.split())) for line in COMMANDS}
    assert len(outcomes) >= 5
    assert both.agree()[-3:-1] == ["site-home", " 1 2 3"]
    both.agree(command=["Rscript", "-e", '.libPaths("v2")', "-e", 'source("job.R")', "other.R"])

    file(".Renviron", "TORCH_A=${TORCH_A}-here\n")
    file(".Rprofile", add.format("v2", 4))
    assert both.agree()[-3:-1] == ["site-here", " 1 4"]
    file(".Renviron", "R_PROFILE_USER=~/.Rprofile\n")
    file("site.R", '.Library.site <- normalizePath("v2")\n')
    assert f"{both.build.folder}/v2" in both.agree()
    for value in ("", "absent"):
        both.env |= {"R_PROFILE_USER": value, "R_ENVIRON_USER": value}
        assert both.agree()[-2] == "-"


RENVIRON_VALUES = (
    *('"x y" # c', "${EMPTY-d}/${EMPTY:-e}/${NONE-${HOME}}", '${NONE-${HOME}x}/${NONE:-"q"}'),
    *(r"a\ b\\c", "$HOME/~", "'${HOME}'", r'"a\"b"', '""', "", "${NONE}", "${HOME:+z}x", "${open"),
)


def test_renviron_is_no_shell_script(both):
    both.env |= {"EMPTY": "", "TORCH_A": "kept"}
    for first, second in zip(RENVIRON_VALUES[::2], RENVIRON_VALUES[1::2], strict=True):
        both.build.file(
            ".Renviron", f"TORCH_A={first}\r\n TORCH_B = {second} \nexport TORCH_HOME=1"
        )
        both.agree()


def test_renv_projects(both):
    file, env = both.build.file, both.env
    renv = both.stack.library("renv-library", "renv")
    env |= {"R_LIBS_USER": renv, "RENV_CONFIG_SYNCHRONIZED_CHECK": "FALSE"}
    env["RENV_CONFIG_SANDBOX_ENABLED"] = "FALSE"
    file("project/.keep", "")
    seen = set()

    def activate(**variables):
        """renv itself makes the library, and then says which it uses."""
        env.update(variables)
        code = "renv::activate()"
        result = both.run("Rscript", "--no-init-file", "-e", code, cwd="project")
        assert result.returncode == 0, result.stderr
        seen.add(library := both.agree(cwd="project")[0])
        for name in variables:
            del env[name]
        return library

    assert "/project/renv/library/R-4.2/" in activate()
    assert "/project/renv/profiles/gpu/renv/library/" in activate(RENV_PROFILE="gpu")
    file("project/renv/profile", "gpu\n")
    assert "/profiles/gpu/" in both.agree(cwd="project")[0]
    file("project/renv/profile", "default\n")
    assert "/linux-debian-" in activate(RENV_PATHS_PREFIX_AUTO="TRUE")
    activate(RENV_PATHS_LIBRARY=both.build.folder / "a", RENV_PATHS_PREFIX="cluster")
    activate(RENV_PATHS_LIBRARY_ROOT=both.build.folder / "b")
    file("project/DESCRIPTION", "Package: study\nVersion: 1.0\n")
    assert "/home/.cache/R/renv/library/project-" in activate()
    activate(XDG_CACHE_HOME=both.build.folder / "c", RENV_PROFILE="gpu")
    assert len(seen) == 7

    file("project/renv/profile", "default\n")
    file("project/renv/settings.json", f'{{"external.libraries": ["{both.build.folder}/v1"]}}')
    file("home/.Renviron", "TORCH_A=home\nRENV_CONFIG_USER_LIBRARY=TRUE\n")
    file("project/.Renviron", "TORCH_B=project\nRENV_CONFIG_USER_PROFILE=TRUE\n")
    file("home/.Rprofile", 'Sys.setenv(TORCH_HOME = "profile"); .libPaths("../v2")\n')
    found = both.agree(cwd="project")
    assert found[1:3] == [f"{both.build.folder}/v1", str(renv)]
    assert found[-4:-1] == ["profile", "home", "project"]
    assert (
        both.agree('renv::load("project")', ["Rscript", "--no-init-file", "job.R"])[0] == found[0]
    )
    env["RENV_CONFIG_AUTOLOADER_ENABLED"] = "FALSE"
    assert both.agree(cwd="project")[0] == f"{both.build.folder}/v2"
