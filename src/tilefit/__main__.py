"""`python -m tilefit`."""

from tilefit.cli.main import program

program()
