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

DRAWN_DEPTH = 32  # of `tree`, which goes on in a new drawing

# C++ names. Past these, a name is shown mangled.
MANGLED_BYTES = 2000
DEMANGLING_CALLS = 50_000

# What fix, setrpaths and undo read
JOURNAL_BYTES = 32 << 20  # some 60,000 changes
RECORD_BYTES = 16 << 20
ZIP_DIRECTORY_BYTES = 32 << 20  # some 250,000 members
ZIP_EXPANSION = 100  # real wheels unpack to a few times their size
ZIP_SMALL_BYTES = 64 << 20  # allowed whatever the expansion: small files of padding pack well
SECTIONS = 10_000
# Tables can overlap and chains can be shared, so a small file could give the verifier endless work.
VERIFIED_RECORDS = 50_000  # headers, dynamic entries and versions
VERIFIED_NAME_BYTES = 1 << 30
VERIFIED_TABLE_BYTES = 512 << 20
