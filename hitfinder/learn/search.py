"""Hyperparameter search with TPE and Hyperband, the two components of BOHB."""

from collections.abc import Callable
from dataclasses import replace

from hitfinder.errors import InputError
from hitfinder.learn.training_loop import DivergenceError, Schedule
from hitfinder.monitor.logs import log

__all__ = ["search_schedule"]

_BUDGETS = (1, 3, 9)  # ninths of the steps


def search_schedule(
    defaults: Schedule, compute_loss: Callable[[Schedule], float], trial_count: int, seed: int
) -> Schedule:
    """Return the schedule with the lowest `compute_loss` among `trial_count` trials.

    The first trial is `defaults`, so the result is never worse. As in BOHB, each budget trains from
    the start, and only the better trials get the next one. The choices depend only on `seed` and
    the losses, so a search is repeatable. Raises InputError if every trial diverges.
    """
    import optuna

    def run_trial(trial: optuna.Trial) -> float:
        schedules[trial.number] = schedule = replace(
            defaults,
            learning_rate=trial.suggest_float(
                "learning_rate", defaults.learning_rate / 30, defaults.learning_rate * 10, log=True
            ),
            weight_decay=trial.suggest_float(
                "weight_decay", defaults.weight_decay / 30, defaults.weight_decay * 10, log=True
            ),
            momentum=trial.suggest_float("momentum", 0.5, 0.97),
            batch_size=trial.suggest_int(
                "batch_size", max(defaults.batch_size // 4, 1), defaults.batch_size * 4, log=True
            ),
        )
        for budget in _BUDGETS:
            try:
                loss = compute_loss(
                    replace(schedule, step_count=max(defaults.step_count * budget // 9, 1))
                )
            except DivergenceError:
                raise optuna.TrialPruned from None
            log.info("trial %d, %d/9 of the steps: loss %.4f", trial.number + 1, budget, loss)
            trial.report(loss, budget)
            if budget < _BUDGETS[-1] and trial.should_prune():
                raise optuna.TrialPruned
        return loss

    schedules: dict[int, Schedule] = {}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name="hitfinder",  # Hyperband assigns trials to its brackets by this name
        sampler=optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=4),
        pruner=optuna.pruners.HyperbandPruner(_BUDGETS[0], _BUDGETS[-1], reduction_factor=3),
    )
    study.enqueue_trial(
        {
            k: getattr(defaults, k)
            for k in ("learning_rate", "weight_decay", "momentum", "batch_size")
        }
    )
    study.optimize(run_trial, trial_count)
    if not study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
        raise InputError("every trial diverged; lower --rate")
    return schedules[study.best_trial.number]
