import dp_accounting
import pytest
from dp_accounting.pld import PLDAccountant

from clients.protocol.accounting import delta_for, epsilon_of, mu_for


@pytest.mark.parametrize(
    ("epsilon", "multiplier"), [(0.5, 7.0318), (1, 3.7306), (2, 1.9938), (3, 1.3906), (8, 0.6002)]
)
def test_the_noise_of_one_step_is_the_analytic_gaussian_mechanisms(epsilon, multiplier):
    assert 1 / mu_for(epsilon, 1e-5) == pytest.approx(multiplier, abs=6e-5)


@pytest.mark.parametrize(
    ("steps", "multiplier", "delta"), [(1, 2, 1e-5), (100, 37, 1e-5), (40, 4, 1e-7)]
)
def test_composed_steps_have_the_epsilon_of_googles_accountant(steps, multiplier, delta):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(dp_accounting.GaussianDpEvent(multiplier), steps)
    ours = epsilon_of(steps**0.5 / multiplier, delta)
    assert ours == pytest.approx(accountant.get_epsilon(delta), rel=1e-3)


@pytest.mark.parametrize("epsilon", [0.01, 1, 1000])
def test_the_two_directions_agree(epsilon):
    assert epsilon_of(mu_for(epsilon, 1e-6), 1e-6) == pytest.approx(epsilon)


def test_delta_is_below_a_tenth_of_one_over_the_rows():
    assert (delta_for(500), delta_for(50_000)) == (1e-5, 2e-6)
