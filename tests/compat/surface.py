"""Describes what users can name: the package's API, the command's options, the metrics and the status report."""

import inspect
from importlib.metadata import entry_points

import click
from prometheus_client.parser import text_string_to_metric_families

import loaderd as ld

from .sources import make_loader

_SPECIAL_METHODS = {"__add__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"}
_BUILT_BY_USERS = {"Loader", "DataError"}  # the other classes' constructors are loaderd's own business
_INTERNAL = {"spec"}  # it has no underscore, but is not documented either

# One of every kind that the API hands out, given a loader that has skipped a sample. Some classes have no public name.
OBJECTS = {
    "ld": lambda loader: ld,
    "loader": lambda loader: loader,
    "iter(loader)": iter,
    "loader.sampler": lambda loader: loader.sampler,
    "dataset": lambda loader: loader.dataset,
    "field": lambda loader: ld.npy("x.npy"),
    "column": lambda loader: ld.column("y"),
    "stats": lambda loader: loader.stats(),
    "stats.skipped[0]": lambda loader: loader.stats().skipped[0],
    "ld.keras()": lambda loader: ld.keras(loader.dataset, 2, output="x", num_workers=0),
    "LoaderError()": lambda loader: ld.LoaderError("text"),
    "DaemonError()": lambda loader: ld.DaemonError("text"),
    "DataError()": lambda loader: ld.DataError("path", "cause", "remedy"),
    "a refused state's error": lambda loader: _raised_by(loader.load_state_dict, {}),
}


def describe(root, label):
    """The public bases, names and signatures of one of the OBJECTS."""
    with make_loader(root, {"dataset": "truncated", "batch_size": 6, "on_error": "skip"}) as loader:
        list(loader)
        specimen = OBJECTS[label](loader)
        names = ld.__all__ if specimen is ld else _public_names(specimen)
        members = {name: getattr(specimen, name) for name in names if name not in _SPECIAL_METHODS}
    callables = [name for name, member in members.items() if inspect.isroutine(member) or name in _BUILT_BY_USERS]
    signatures = {name: parameters(members[name]) for name in callables}
    return {"bases": _public_bases(specimen), "names": names, "signatures": signatures}


def _raised_by(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error


def _public_names(specimen):
    foreign = [kind for kind in type(specimen).__mro__ if not kind.__module__.startswith("loaderd")]
    public = {name for name in dir(specimen) if not name.startswith("_")} - _INTERNAL
    if hasattr(specimen, "__next__"):  # users rely only on an iterator's special methods
        public = set()
    return sorted(public.difference(*map(dir, foreign)) | _SPECIAL_METHODS.intersection(dir(specimen)))


def _public_bases(specimen):
    """The names of the built-in and the exported classes of which this is an instance."""
    classes = type(specimen).__mro__[:-1]
    return [kind.__name__ for kind in classes if kind.__module__ == "builtins" or kind.__name__ in ld.__all__]


def parameters(function):
    """Each as "kind name" or "kind name=default". Annotations are left out: their text varies with Python."""
    return [
        f"{parameter.kind.name.lower()} {name}" + f"={parameter.default!r}" * (parameter.default is not parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def commands():
    """For `loaderd` and each of its commands: what it accepts, and what it cannot do without."""
    main = entry_points(group="console_scripts")["loaderd"].load()
    top = click.Context(main, info_name="loaderd", **main.context_settings)
    contexts = [top]
    for name in main.list_commands(top):
        command = main.get_command(top, name)
        contexts.append(click.Context(command, top, name, **command.context_settings))
    return {context.command_path: _describe_command(context) for context in contexts}


def _describe_command(context):
    arguments = [parameter for parameter in context.command.params if isinstance(parameter, click.Argument)]
    options = [parameter for parameter in context.command.params if isinstance(parameter, click.Option)]
    return {
        "accepts": [
            *sorted(context.help_option_names),
            *(f"{argument.name} as argument {place}" for place, argument in enumerate(arguments, 1)),
            *(f"{flag} {fact}" for option in options for flag in option.opts for fact in _facts(option, context)),
        ],
        "requires": [max(parameter.opts, key=len) for parameter in context.command.params if parameter.required],
    }


def _facts(option, context):
    yield "as a flag" if option.is_flag else "with a value"
    if option.multiple:
        yield "repeatedly"
    if not option.is_flag and isinstance(option.default, str | int | float):  # click's "no default" varies
        yield f"defaulting to {option.default}"
    for choice in getattr(option.type, "choices", ()):
        yield f"set to {choice}"
    for variable in [option.envvar] if isinstance(option.envvar, str) else option.envvar or ():
        yield f"from ${variable}"
    if context.auto_envvar_prefix and option.allow_from_autoenv:
        yield f"from ${context.auto_envvar_prefix}_{option.name.upper()}"


def metrics(page):
    """Each metric with its type, and with each of its labels."""
    facts = set()
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            facts |= {f"{sample.name} as a {family.type}", *(f"{sample.name} by {label}" for label in sample.labels)}
    return sorted(fact for fact in facts if fact.startswith("loaderd_"))


def key_paths(value, path="report"):
    """The path of every key in a tree of dicts and lists."""
    if isinstance(value, list):
        return sorted({found for member in value for found in key_paths(member, f"{path}[]")})
    if isinstance(value, dict):
        return sorted(found for key, member in value.items() for found in key_paths(member, f"{path}.{key}"))
    return [path]
