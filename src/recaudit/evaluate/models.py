"""The policies and monitors of an evaluation, validated for compatibility."""

from dataclasses import dataclass
from pathlib import Path

from recaudit.errors import RecauditError
from recaudit.guard.monitor import Monitor
from recaudit.policy.directory import Policy, PolicyLike, load_policy
from recaudit.store.files import atomic_directory
from recaudit.store.paths import get_bundled_path

SHAPED_MONITOR_DIRECTORY = "monitor"
"""The subdirectory of a shaped policy that holds its monitor."""


@dataclass(frozen=True, kw_only=True)
class EvaluationModels:
    walker: Policy
    monitor: Monitor
    recovery: Policy
    shaped: Policy | None
    shaped_monitor: Monitor | None
    control: Policy | None
    """The walker fine-tuned for as long as the shaped one, without the shaping term."""

    def get_identities(self) -> dict[str, str | None]:
        """Return the hash of each model by role, or None for an absent model."""
        return {
            role: model and (model.identity if isinstance(model, Policy) else model.fingerprint)
            for role, model in vars(self).items()
        }

    def save(self, directory: Path) -> None:
        """Copy each model to `directory / role` for replay, unless that copy exists."""
        for role, model in vars(self).items():
            if model is not None and not (directory / role).is_dir():
                with atomic_directory(directory / role) as copy:
                    model.save(copy)


def load_models(
    policy: PolicyLike,
    monitor: Path | str | None,
    recovery: PolicyLike,
    shaped: PolicyLike,
    shaped_monitor: Path | str | None,
    control: PolicyLike,
    use_bundled: bool = True,
) -> EvaluationModels:
    """Load and validate the models. For the bundled walker, they default to the bundled ones."""
    walker = load_policy(policy)
    if use_bundled and (policy is None or walker.fingerprint == load_policy().fingerprint):
        monitor = monitor or get_bundled_path("monitor")
        recovery = recovery or get_bundled_path("recovery")
        if shaped is None:
            shaped, control = get_bundled_path("shaped"), control or get_bundled_path("fine-tuned")

    def load_compatible(source: PolicyLike) -> Policy | None:
        other = None if source is None else load_policy(source, walker.terms)
        if other is not None and other.wiring != walker.wiring:
            raise RecauditError(
                f"{other.path} belongs to another robot than {walker.path}: its scene or "
                "policy.toml differs. Give a policy that was fine-tuned from this one."
            )
        return other

    walker_monitor = None if monitor is None else Monitor(monitor)
    if walker_monitor is not None:
        walker_monitor.require_for(walker)
    recovery_policy, shaped_policy = load_compatible(recovery), load_compatible(shaped)
    if walker_monitor is None or recovery_policy is None:
        raise RecauditError(
            f"A guard for {walker.path} needs --monitor and --recovery. Make them with `recaudit "
            "audit --training-set`, then `recaudit distill` and `recaudit train recovery`."
        )
    own_monitor = None
    if shaped_policy is not None and (
        shaped_monitor or (shaped_policy.path / SHAPED_MONITOR_DIRECTORY).is_dir()
    ):
        own_monitor = Monitor(shaped_monitor or shaped_policy.path / SHAPED_MONITOR_DIRECTORY)
        own_monitor.require_for(shaped_policy)
    return EvaluationModels(
        walker=walker,
        monitor=walker_monitor,
        recovery=recovery_policy,
        shaped=shaped_policy,
        shaped_monitor=own_monitor,
        control=load_compatible(control),
    )
