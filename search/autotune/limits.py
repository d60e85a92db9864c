"""How far a search may go beyond what a kernel's author wrote, going by the kernel's IR."""

from dataclasses import replace

from nosa_tune.search.autotune import session
from nosa_tune.search.autotune.analysis.hazards import Hazards
from nosa_tune.search.autotune.keys import BITS
from nosa_tune.search.autotune.replay.call import SentConfig
from nosa_tune.search.autotune.replay.problem import KernelProblem, read_hazards
from nosa_tune.search.core.tuner import Tuner
from nosa_tune.search.core.workers.worker import Failure

USUAL_WARPS = 4
STAND_IN_ARCH = 90  # whose IR is read for a kernel that runs in the interpreter


def restricted(problem: KernelProblem, tuner: Tuner) -> tuple[KernelProblem, str]:
    """Keeps only the candidates that may be safe, and gives the reason if it leaves some out."""
    launch = problem.launch
    if not launch.trial_limit or launch.options.space:  # every config is the author's
        return problem, ""
    hazards = _hazards(problem, tuner, problem.sent(problem.candidates.default))
    if hazards.race:
        return replace(problem, candidates=problem.candidates.only_moving()), hazards.race
    if not launch.is_plain:
        return problem, ""

    wants_equal_bits = BITS in launch.key
    strictness = problem.strictness._replace(
        keeps_all_bits=wants_equal_bits,
        # A row's sum would come to depend on its batch. Only a matrix product gains enough to be
        # worth that.
        keeps_wide_bits=hazards.reduces and not (hazards.multiplies or hazards.has_atomics),
    )
    problem = replace(problem, strictness=strictness)
    if wants_equal_bits and (hazards.reduces or hazards.multiplies or hazards.has_atomics):
        only_stages = problem.candidates.only_moving("num_stages")
        return replace(
            problem, candidates=only_stages
        ), "in a deterministic mode, its sums must keep their order"
    return problem, ""


def objection_to(problem: KernelProblem, tuner: Tuner, config: SentConfig) -> str | None:
    """Reads a winner's own IR too, since a moved constant can change what its threads share."""
    if config.is_listed or problem.launch.options.space:
        return None
    listed = problem.candidates.listed[config.listed_index]
    listed_warps = _warps(problem, listed.values)
    return _hazards(problem, tuner, config).objection(
        listed_warps, _warps(problem, problem.values(config))
    )


def _warps(problem: KernelProblem, values: dict[str, int]) -> int:
    return values.get("num_warps") or problem.launch.kwargs.get("num_warps") or USUAL_WARPS


def _hazards(problem: KernelProblem, tuner: Tuner, config: SentConfig) -> Hazards:
    roles = problem.launch.kernel.roles
    switches = (roles.sizes | roles.switches) - {*problem.launch.kernel.constants}
    compilers = tuner.gpus[0].compilers or session.current().lone_compiler()
    arch = tuner.gpu.arch or STAND_IN_ARCH
    with compilers.borrow() as worker:
        for changed in (switches, set()):  # a kernel may compile only with its 1 in place
            try:
                return worker.call(
                    problem.compile_seconds(config),
                    read_hazards,
                    problem.snapshot,
                    config,
                    changed,
                    arch,
                )
            except Failure as failure:
                cause = failure.detail.splitlines()[-1] if failure.detail else failure.status
    # The interpreter runs code that no compiler takes, and has no threads to race.
    if problem.device.type == "cpu":
        return Hazards()
    return Hazards(race=f"its IR could not be read: {cause}")
