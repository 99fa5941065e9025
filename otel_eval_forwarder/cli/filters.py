"""The options by which `results` and `export` choose agents and times."""

from typing import Annotated

import typer

AgentOption = Annotated[
    list[str] | None,
    typer.Option(
        "--agent", metavar="NAME", help="Only this agent; may be repeated. A name alone covers every version."
    ),
]
SinceOption = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="Only windows that end after this: an age (24h, 7d), or a UTC date or time (2026-03-01T14:30).",
    ),
]
UntilOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Only windows that start before this, written the same way."),
]
