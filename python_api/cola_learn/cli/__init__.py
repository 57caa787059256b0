"""The cola-kernels command."""

import typer

from cola_learn.cli import check
from cola_learn.cli.diagnose import diagnose
from cola_learn.cli.evaluate import evaluate
from cola_learn.cli.generate import generate
from cola_learn.cli.info import info
from cola_learn.cli.options import train_command, tuned_options
from cola_learn.slp import command as slp
from cola_learn.tasks import TASKS

train = typer.Typer(help="Train a network on a task, and score it.", no_args_is_help=True)
for task in TASKS.values():
    train.command(task.name, help=task.help, epilog=tuned_options(task))(train_command(task))
train.command(slp.TASK)(slp.slp_mnist)

app = typer.Typer(
    help="Train recurrent and spiking networks online.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(train, name="train")
app.command()(evaluate)
app.command()(generate)
app.command()(diagnose)
app.command()(info)
app.command()(check.check)
