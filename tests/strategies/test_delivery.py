import numpy as np

from strategies.delivery import balance


def test_unequal_clients_are_spread_evenly_and_equal_ones_in_turn():
    loads = np.array([900.0, 100, 500, 100, 200])
    assert np.bincount(balance(loads, 2), loads).tolist() == [900, 900]
    assert balance(np.ones(5), 3).tolist() == [0, 1, 2, 0, 1]
