"""The `demo` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

OutputOption = Annotated[Path, typer.Option("--out", help="Receives the picture and the server's log.")]


def demo(output_directory: OutputOption = Path("demo-output")) -> None:
    """Start the server on synthetic scans, and let a simulated expert teach it."""
    from adaptlabel.client.demo import ROUND_COUNT, start_demo
    from adaptlabel.engine.engine import DEFAULT_QUERY_COUNT

    output_directory.mkdir(parents=True, exist_ok=True)
    print("Starting the server on synthetic scans...", flush=True)
    with start_demo(output_directory / "server.log") as running_demo:
        effort = f"{ROUND_COUNT} rounds of {DEFAULT_QUERY_COUNT} questions"
        print(f"A simulated expert answers {effort} a case. Dice, in percent:\n")
        print(f"{'case':<14}{'source':>8}{'first look':>12}{'reviewed':>10}", flush=True)
        for result in running_demo.annotate_cases():
            scores = f"{result.source_dice:>8.1f}{result.initial_dice:>12.1f}{result.corrected_dice:>10.1f}"
            print(f"{result.case_id:<14}{scores}", flush=True)

        figure_path = output_directory / "before-after.png"
        running_demo.save_figure(figure_path)
        print(f"\nPicture: {figure_path}")
        if sys.stdout.isatty():
            review_url = f"{running_demo.client.url}/review"
            print(f"The last case is yours. Open {review_url} in a browser. Ctrl-C stops the server.")
            running_demo.process.wait()
