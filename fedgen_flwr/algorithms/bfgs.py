"""The exact solver of `model=logistic` under the cell rule."""

from dataclasses import dataclass

import numpy as np

from fedgen_flwr import Array, Arrays, Job, Round
from fedgen_flwr.algorithms.newton import Newton, places_of, solve

_SETTLED = 1e-6
"""Once no coefficient moves by so much, the fit is finished."""


@dataclass(frozen=True)
class BFGS(Newton):
    """Reaches the fit of Newton's method in more rounds, with no Hessian after the first.

    Two large cells can share a single patient. Their entry of the Hessian is then that patient's
    p (1 - p), and a few rounds' entries can be solved for the whole row. So clients send the mean
    of x xᵀ once, and then the mean of p (1 - p) over all rows. The product of the two is the first
    guess at the Hessian, which the gradients correct (Nocedal and Wright 2006, algorithm 7.4).
    """

    fewest_rounds = 50
    stores = ("last_step",)

    def init(self, model: Array) -> Arrays:
        none_yet = np.zeros((0, len(model)))
        return super().init(model) | {
            "moves": none_yet,
            "changes": none_yet,
            "last_step": np.array(1.0),
        }

    def _curvature(self, job: Job, x: Array, p: Array, shares: Array, places: Array) -> Arrays:
        sums = {"curvature": np.diag(shares @ p) - p.T * shares @ p}
        if job.round == 1:
            sums["squares"] = x.T * shares @ x
        return sums

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        if state["last_step"] < _SETTLED:  # tiny further steps would only measure the Hessian
            return round.model, state
        decay, loss, gradient = self._penalised(round)
        if round.number == 1:
            state = state | {"squares": round.means["squares"]}
        else:
            state = _with_move(state, round.model - state["model"], gradient - state["gradient"])
        if loss > state["loss"] + 1e-9:
            return (state["model"] + round.model) / 2, state

        places = places_of(round.layout, round.task).ravel()
        guess = np.diag(decay)
        guess[np.ix_(places, places)] += np.kron(round.means["curvature"], state["squares"])
        step = _step(guess, gradient, state["moves"], state["changes"])
        reached = {"model": round.model, "loss": loss, "gradient": gradient}
        return round.model - step, state | reached | {"last_step": np.array(np.abs(step).max())}


def _with_move(state: Arrays, move: Array, change: Array) -> Arrays:
    """Remember a move of the model, and the change of the gradient that it caused."""
    if move @ change <= 0:  # the loss is convex, so the move was lost in rounding
        return state
    moves, changes = np.vstack([state["moves"], move]), np.vstack([state["changes"], change])
    return state | {"moves": moves, "changes": changes}


def _step(guess: Array, gradient: Array, moves: Array, changes: Array) -> Array:
    """Divide the gradient by the guessed Hessian, as corrected by each move, the oldest first."""
    alongs = []
    for move, change in zip(moves[::-1], changes[::-1], strict=True):
        alongs.append(move @ gradient / (move @ change))
        gradient = gradient - alongs[-1] * change
    step = solve(guess, gradient)
    for move, change, along in zip(moves, changes, alongs[::-1], strict=True):
        step += (along - change @ step / (move @ change)) * move
    return step
