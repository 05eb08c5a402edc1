from tests.commands.conftest import train

__all__ = ["train"]
