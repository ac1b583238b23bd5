"""Code, command lines and dashboards that were written for a release keep working: its surface may only grow."""

import pytest

from . import surface
from .releases import each_recorded, each_release


def extends(parameters, released):
    """Whether a signature only adds optional parameters to a released one, and moves no positional one."""
    positional = [parameter for parameter in released if parameter.startswith("positional")]
    return (
        set(released) <= set(parameters)
        and parameters[: len(positional)] == positional
        and all("=" in added or added.startswith("var_") for added in set(parameters) - set(released))
    )


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, new=0, *, c=2, d=3: None, True),
        (lambda a, b=1, *, d=3, new=0, c=2, **more: None, True),
        (lambda a, new=0, b=1, *, c=2, d=3: None, False),
        (lambda a, b=1, *, c=2, d=3, new: None, False),
        (lambda a, b=1, *, c=2: None, False),
        (lambda renamed, b=1, *, c=2, d=3: None, False),
        (lambda a, *, b=1, c=2, d=3: None, False),
        (lambda a, b=0, *, c=2, d=3: None, False),
    ],
)
def test_a_signature_may_gain_only_optional_parameters(function, is_compatible):
    released = surface.parameters(lambda a, b=1, *, c=2, d=3: None)
    assert extends(surface.parameters(function), released) is is_compatible


@each_recorded("api")
def test_an_object_keeps_its_bases_names_and_signatures(root, release, name, recorded):
    today = surface.describe(root, name)
    assert set(recorded["bases"]) <= set(today["bases"])
    assert set(recorded["names"]) <= set(today["names"])
    for member, released in recorded["signatures"].items():
        assert extends(today["signatures"][member], released), (member, released, today["signatures"][member])


@each_recorded("commands")
def test_a_command_accepts_as_much_and_requires_no_more(release, name, recorded):
    command = surface.commands()[name]
    assert set(recorded["accepts"]) <= set(command["accepts"])
    assert set(command["requires"]) <= set(recorded["requires"])


@each_release
def test_the_metrics_keep_their_names_types_and_labels(release, daemon):
    assert set(release.read("daemon")["metrics"]) <= set(surface.metrics(daemon.metrics()))
