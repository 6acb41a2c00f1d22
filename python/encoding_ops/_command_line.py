"""What must be settled before torch is imported, if Python runs ``python -m encoding_ops``."""

import sys

IS_OURS = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __package__

# Unless asked not to, Python puts a folder first on the path: for us, the working one. It belongs
# to the user's project, whose `random.py` torch would take for the standard module.
HAS_FIRST_FOLDER = not getattr(sys.flags, "safe_path", sys.flags.isolated)
if IS_OURS and HAS_FIRST_FOLDER:
    del sys.path[0]
