"""`python -m loaderd` is the `loaderd` command."""

from loaderd.cli import main

if __name__ == "__main__":
    main(prog_name="loaderd")
