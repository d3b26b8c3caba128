"""`python -m xla_orch` is the `xla-orch` command."""

from xla_orch.cli import main

if __name__ == "__main__":
    main(prog_name="xla-orch")
