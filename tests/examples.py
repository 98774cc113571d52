"""A script that runs one page's examples in order: examples.py PAGE.

Commands and Python blocks run in separate processes, so neither relies on the other's imports.
A block that starts with a comment naming a file is saved as that file. Commands marked
`long: only planned` are too slow or need a cluster, so only their options and settings are checked.
"""

import re
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

CODE_BLOCK_PATTERN = re.compile(
    r"(<!-- long: only planned -->\n)?```(sh|python|toml)\n(.*?)```", re.DOTALL
)
SETUP_PROGRAMS = {"make", "source", "pip", "ray"}


def run_command(arguments, is_dry_run):
    import typer.main

    from bathyal import cli
    from bathyal.experiments import EXPERIMENTS

    cli.set_search_directory(Path.cwd())
    if is_dry_run and arguments[0] == "reproduce":
        reproduce = typer.main.get_command(cli.app).commands["reproduce"]
        assert reproduce.make_context("reproduce", arguments[1:]).params["name"] in EXPERIMENTS
        return
    if is_dry_run:
        arguments = [*(argument.replace("s3://", "") for argument in arguments), "--dry-run"]
    assert not cli.app(arguments, standalone_mode=False)


def run_page(page, executor):
    sys.path.append(str(Path.cwd()))
    namespace = {"__name__": "__main__"}
    for is_dry_run, language, text in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if file_match := re.match(r"# (\w+\.\w+)\n", text):
            Path(file_match[1]).write_text(text)
        elif language == "python":
            exec(compile(text, page, "exec"), namespace)
        else:
            for line in filter(None, text.replace("\\\n", "").splitlines()):
                program, *arguments = shlex.split(line, comments=True)
                assert program in {"bathyal", *SETUP_PROGRAMS}, line
                if program == "bathyal":
                    executor.submit(run_command, arguments, is_dry_run).result()


if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        run_page(Path(sys.argv[1]), executor)
