"""The `amgn` command as a process of its own."""

from amgn.utils.process import quick_process


def main() -> None:
    with quick_process():
        from amgn.cli import app

        app(prog_name="amgn")


if __name__ == "__main__":
    main()
