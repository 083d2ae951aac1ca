"""The `adaptlabel` command."""

import sqlite3
import sys

import typer

from adaptlabel.cli import label, model, state
from adaptlabel.cli.data import run_data
from adaptlabel.cli.demo import demo
from adaptlabel.cli.learn import run_learn
from adaptlabel.cli.segment import run_segment
from adaptlabel.cli.serve import run_serve
from adaptlabel.cli.simulate import run_simulate
from adaptlabel.cli.train import train
from adaptlabel.utils.errors import AdaptLabelError
from adaptlabel.utils.progress import show_progress
from adaptlabel.utils.runtime import configure_runtime

app = typer.Typer(
    help="Adapt a segmentation model to this site's scans.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("serve")(run_serve)
app.command("segment")(run_segment)
app.command("simulate")(run_simulate)
app.command("learn")(run_learn)
app.command("train")(train)
app.command("data")(run_data)
app.command("demo")(demo)
app.add_typer(model.app, name="model")
app.add_typer(state.app, name="state")
app.add_typer(label.app, name="label")


def main() -> None:
    """Run the command in `sys.argv`. An expected error ends it with its message and exit status 1."""
    configure_runtime()
    try:
        with show_progress():
            app(prog_name="adaptlabel")
    except (AdaptLabelError, OSError, sqlite3.Error) as error:
        sys.exit(f"Error: {error}")
