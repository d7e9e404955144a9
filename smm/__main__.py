"""`python -m smm` prints what a bug report needs."""

from smm._commands.about import main

main(prog_name="python -m smm")
