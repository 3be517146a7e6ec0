"""The entry point of `python -m fastar`, which is equivalent to the command `fastar`."""

from fastar.cli import app

app(prog_name="fastar")
