from tests.commands.conftest import amgn_command, train

__all__ = ["amgn_command", "train"]
