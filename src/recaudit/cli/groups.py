"""Option groups: command-line options that reach a command as one typed value."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


class OptionGroup:
    """Marks a parameter, as in `Annotated[Compute, OptionGroup(Compute, engine=Engine)]`.

    The parameter receives the result of `factory`. `options` maps keyword arguments of `factory`
    to Typer annotations or to nested groups; without any, the annotations of `factory` apply.
    Defaults come from the signature of `factory`, and arguments that are None are not passed.
    """

    def __init__(self, factory: Callable[..., Any], /, **options: Any) -> None:
        declared = inspect.signature(factory).parameters
        self._factory = factory
        self._groups: dict[str, OptionGroup] = {}
        self._names: list[str] = []
        self.parameters: list[inspect.Parameter] = []
        annotations = options or {name: each.annotation for name, each in declared.items()}
        for name, annotation in annotations.items():
            marker = getattr(annotation, "__metadata__", [None])[0]
            if isinstance(marker, OptionGroup):
                self._groups[name] = marker
                self.parameters += marker.parameters
                continue
            default = declared[name].default if name in declared else None
            kind = inspect.Parameter.KEYWORD_ONLY
            self._names.append(name)
            self.parameters.append(
                inspect.Parameter(name, kind, default=default, annotation=annotation)
            )

    def build_value(self, parsed: dict[str, Any]) -> Any:
        """Call `factory` with this group's options from `parsed`, building nested groups first."""
        values = {name: parsed[name] for name in self._names}
        values |= {name: group.build_value(parsed) for name, group in self._groups.items()}
        return self._factory(**{name: value for name, value in values.items() if value is not None})


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` for Typer, with each `OptionGroup` parameter replaced by its options."""
    group = OptionGroup(command)

    @functools.wraps(command)
    def run_command(**parsed: Any) -> None:
        group.build_value(parsed)

    run_command.__signature__ = inspect.Signature(group.parameters)  # type: ignore[attr-defined]
    return run_command
