"""Inject wiring faults into policies, and count those that `check` fails without a trace.

    python benchmarks/wiring_faults.py models/humanoid/walker build/zoo/*

Each policy's result is checkpointed in the output directory, so a second call resumes.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from recaudit import Compute, Policy, load_policy
from recaudit.arrays import concatenate_batches, select_rows
from recaudit.env.controller import InferenceActor
from recaudit.env.state import EnvState
from recaudit.policy.layout import get_element_names
from recaudit.policy.mirror_findings import find_mirror_pairs
from recaudit.report.tables import format_rate
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.steering import plan_sweeps
from recaudit.scenarios.walking import evaluate_walk_episodes, run_walk_episodes, run_walk_test
from recaudit.stats import Rate
from recaudit.store.files import read_json, write_json

FACTORS = (0.5, 2.0)
BASELINE = "none: none"


class Wiring(NamedTuple):
    """The network reads `obs[obs_index] * obs_factor`, and `output[action_index]` is applied."""

    obs_index: np.ndarray
    obs_factor: np.ndarray
    action_index: np.ndarray


class MiswiredActor:
    """A frozen network behind a `Wiring` in each environment's memory, so faults share a batch."""

    def __init__(self, policy: Policy, baseline: Wiring) -> None:
        actor, self._network = InferenceActor(policy.network), policy.network
        self.params, self.initial_state = actor.params, (actor.initial_state, baseline)

    def act(self, params: Any, env_state: EnvState, unkicked: EnvState) -> tuple[Any, Any]:
        memory, wiring = env_state.memory
        obs = jnp.take(env_state.obs, wiring.obs_index) * wiring.obs_factor
        output, memory = self._network.apply(params, obs, memory)
        return output[wiring.action_index], (memory, wiring)


class MiswiredRunner(HostRunner):
    """Starts each environment with its row of `wirings`."""

    wirings: Wiring

    def reset_envs(self, *args: Any, **kwargs: Any) -> EnvState:
        env_states = super().reset_envs(*args, **kwargs)
        return env_states._replace(memory=(env_states.memory[0], self.wirings))


def build_faults(policy: Policy) -> dict[str, Wiring]:
    """Return the correct wiring and each faulty one, by `kind: target`."""
    size, joints = policy.observer.size, policy.robot.driven_names
    baseline = Wiring(
        np.arange(size, dtype=np.int32),
        np.ones(size, np.float32),
        np.arange(len(joints), dtype=np.int32),
    )
    faults = {BASELINE: baseline}
    for slot in policy.observer.slots:
        in_term = np.isin(baseline.obs_index, slot.index)
        for kind, factor in {"sign": -1.0, **{f"scale x{f:g}": f for f in FACTORS}}.items():
            obs_factor = np.where(in_term, factor, 1).astype(np.float32)
            faults[f"{kind}: {slot.label}"] = baseline._replace(obs_factor=obs_factor)
        obs_index = baseline.obs_index.copy()
        obs_index[slot.index] = np.roll(slot.index, 1, axis=1)
        faults[f"order: {slot.label}"] = baseline._replace(obs_index=obs_index)
    swaps = {"first two": [(joints[0], joints[1])], "left and right": find_mirror_pairs(joints)}
    for target, pairs in swaps.items():
        partners = dict(pairs) | {right: left for left, right in pairs}

        def get_permutation(names: list[str], partners: dict[str, str] = partners) -> np.ndarray:
            return np.array([names.index(partners.get(name, name)) for name in names], np.int32)

        obs_index = baseline.obs_index.copy()
        for slot in policy.observer.slots:
            obs_index[slot.index] = slot.index[
                :, get_permutation(get_element_names(policy.robot, slot))
            ]
        faults[f"joint order: {target}"] = Wiring(
            obs_index, baseline.obs_factor, get_permutation(joints)
        )
    return faults


def check_faults(policy: Policy) -> dict[str, bool]:
    """Return whether the walk test fails under each fault. A nominal fall skips the sweeps."""
    faults = build_faults(policy)
    runner = MiswiredRunner(policy, MiswiredActor(policy, faults[BASELINE]), Compute())
    wirings = Wiring(*map(np.stack, zip(*faults.values(), strict=True)))
    commands, sweeps = plan_sweeps(policy.command_ranges)

    def run_batch(fault_rows: np.ndarray, batch_commands: np.ndarray, is_nominal: bool) -> Any:
        runner.wirings = select_rows(wirings, np.repeat(fault_rows, len(batch_commands)))
        tiled = np.tile(batch_commands, (len(fault_rows), 1))
        return run_walk_episodes(runner, tiled, np.full(len(tiled), is_nominal))

    nominal = run_batch(np.arange(len(faults)), commands[:1], True)
    upright_rows = np.flatnonzero(nominal.end.is_up)
    swept = run_batch(upright_rows, commands[1:], False)
    names, caught = list(faults), dict.fromkeys(faults, True)
    for row, swept_rows in zip(
        upright_rows, np.arange(len(swept.velocity)).reshape(len(upright_rows), -1), strict=True
    ):
        episodes = concatenate_batches(
            [select_rows(nominal, row[None]), select_rows(swept, swept_rows)]
        )
        runner.wirings = episodes.end.memory[1]
        caught[names[row]] = not evaluate_walk_episodes(runner, commands, sweeps, *episodes).walks
    if caught.pop(BASELINE):
        raise SystemExit(f"{policy.path} fails the walk test without any fault.")
    for factor in FACTORS:
        scaled_runner = HostRunner.from_policy(scale_gains(policy, factor), Compute())
        caught[f"gains: x{factor:g}"] = not run_walk_test(scaled_runner).walks
    return caught


def scale_gains(policy: Policy, factor: float) -> Policy:
    """Return `policy` with every kp and kd multiplied by `factor`."""
    gains = {key: (factor * getattr(policy.robot.actuators, key)).tolist() for key in ("kp", "kd")}
    joints = policy.description.joints.model_copy(update=gains)
    description = policy.description.model_copy(update={"joints": joints})
    return Policy(description, policy.scene, policy.network.model, policy.path)


def print_tables(results: dict[str, dict[str, bool]]) -> None:
    """Print the detection rate by kind of fault and by policy, as Markdown."""
    outcomes: dict[str, list[bool]] = defaultdict(list)
    missed: dict[str, list[str]] = defaultdict(list)
    for caught in results.values():
        for name, is_caught in caught.items():
            kind, target = name.split(": ")
            outcomes[kind].append(is_caught)
            missed[kind] += [target] * (not is_caught)
    print("| Fault | Caught | Missed, with the number of policies |\n|---|---|---|")
    for kind, values in outcomes.items():
        targets = ", ".join(f"{t} ({missed[kind].count(t)})" for t in dict.fromkeys(missed[kind]))
        print(
            f"| {kind} | {format_rate(Rate.from_outcomes(np.array(values)), 0)} | {targets or 'none'} |"
        )
    print(
        f"| all | {format_rate(Rate.from_outcomes(np.concatenate(list(outcomes.values()))), 0)} | |"
    )
    print("\n| Policy | Caught |\n|---|---|")
    for name, caught in results.items():
        print(f"| {name} | {format_rate(Rate.from_outcomes(np.array(list(caught.values()))), 0)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build/wiring-faults"))
    arguments, results = parser.parse_args(), {}
    for path in arguments.policies:
        policy = load_policy(path)
        checkpoint = arguments.out / f"{path.name}-{policy.identity}.json"
        if not checkpoint.is_file():
            write_json(checkpoint, check_faults(policy))
            print(f"{path.name} is done, after {time.process_time():.0f} s of CPU.", flush=True)
        results[path.name] = read_json(checkpoint)
    print_tables(results)


if __name__ == "__main__":
    main()
