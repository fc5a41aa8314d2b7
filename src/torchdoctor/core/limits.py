"""The limits on size and depth. docs/bad-input.md has the largest real value beside each."""

# Text files
LIST_ENTRIES = 1 << 12  # taken from one list: folders, packages, assignments, devices
VARIABLE_BYTES = 1 << 17  # Linux starts no program with a longer variable
PATH_BYTES = 1 << 12  # nor does it open a longer path
SHELL_BYTES = 1 << 21  # all that the expansions in R's ldpaths or Renviron files add up to
SHELL_DEPTH = 32

# Saved reports, node files, and the verdicts of other nodes
JSON_BYTES = 8 << 20
JSON_VALUES = 1 << 18
HOSTS = 1 << 17
HOST_NAME_BYTES = 255

# What preflight reads from sections
FATBIN_HEADERS = 1 << 17
DWARF_BYTES = 32 << 20  # of what has to be in memory: the strings, and compressed sections
DWARF_UNIT_BYTES = 1 << 16  # read to get at one unit's producer

# C++ names. Past these, a name is shown mangled.
MANGLED_BYTES = 2000
DEMANGLING_CALLS = 50_000
