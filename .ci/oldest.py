"""Print constraints.txt, with each package that has a minimum version in pyproject.toml pinned to that minimum."""

import re
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).parent.parent
# These promise users nothing.
OWN_EXTRAS = {"all", "test", "dev", "integrations", "benchmark", "benchmark-buckets", "benchmark-latency"}


def name_in(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
pins = {name_in(line): line for line in (REPOSITORY / "constraints.txt").read_text().splitlines() if name_in(line)}
for group, requirements in {"dependencies": project["dependencies"], **project["optional-dependencies"]}.items():
    for requirement in requirements:
        if ">=" in requirement:
            pins[name_in(requirement)] = requirement.replace(">=", "==")
        elif group not in OWN_EXTRAS:
            raise SystemExit(f"Give {requirement} a minimum version in pyproject.toml.")
print(*pins.values(), sep="\n")
