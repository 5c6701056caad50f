import pytest
import torch
from torch_geometric.data import Data

from pyg_fair_impute import Estimate, Imputer, RegressionPropagation
from pyg_fair_impute.core.state import FittedState, Mode, StateKey

COUNT, SCOPE = StateKey[int]("count"), StateKey[None]("scope")


def fail_if_called():
    pytest.fail("the statistic was computed")


def to_serving(state):
    return FittedState(Mode.SERVE, state.entries)


def test_a_call_computes_and_stores_nothing():
    state = FittedState(Mode.CALL)
    assert [state.learn_value(COUNT, lambda value=value: value) for value in (1, 2)] == [1, 2]
    state.record_value(COUNT, fail_if_called)
    assert state.recall_value(COUNT) is None
    assert not state.entries


def test_serving_returns_the_value_of_the_fit():
    state = FittedState(Mode.FIT)
    state.learn_value(COUNT, lambda: 3)
    serving = to_serving(state)
    serving.record_value(COUNT, fail_if_called)
    serving.replace_value(COUNT, 4)
    assert serving.learn_value(COUNT, fail_if_called) == serving.recall_value(COUNT) == 3


def test_indices_and_scopes_separate_entries():
    state = FittedState(Mode.FIT)
    scopes = [state, state.enter_scope(SCOPE), state.enter_scope(SCOPE.with_index(1))]
    entries = [(scope, key) for scope in scopes for key in (COUNT, COUNT.with_index(0))]
    for value, (scope, key) in enumerate(entries):
        scope.record_value(key, lambda value=value: value)
    assert [scope.get_value(key) for scope, key in entries] == list(range(6))


def test_a_repeated_key_raises_and_keeps_the_first_value():
    state = FittedState(Mode.FIT)
    state.record_value(COUNT, lambda: 1)
    for write in state.record_value, state.learn_value:
        with pytest.raises(ValueError, match="already stored the count"):
            write(COUNT, lambda: 2)
    assert state.learn_shared_value(COUNT, fail_if_called) == 1


def test_a_missing_key_raises():
    serving = FittedState(Mode.SERVE)
    for read in (
        serving.get_value,
        serving.recall_value,
        lambda key: serving.learn_value(key, fail_if_called),
        lambda key: serving.learn_shared_value(key, fail_if_called),
        lambda key: FittedState(Mode.FIT).replace_value(key, 1),
    ):
        with pytest.raises(ValueError, match="stored no count"):
            read(COUNT)


class LearnedMaximum(Imputer):
    names: tuple[str, ...] = ()

    uses_graph = False

    def solve(self, problem):
        maxima = [problem.learn(name, lambda: problem.known.high) for name in self.names]
        return Estimate.filling(problem, maxima[-1])


TRAINING = Data(x=torch.tensor([[1.0], [5.0], [torch.nan]]))
REQUEST = Data(x=torch.tensor([[9.0], [torch.nan]]))


@pytest.mark.parametrize("name", ["maximum", "scales", "mean", "tamed/mean", "hop 1/shift", "{}"])
def test_a_users_statistic_may_have_any_name(name):
    assert LearnedMaximum(names=(name,)).fit(TRAINING)(REQUEST).x.tolist() == [[9], [5]]


def test_a_users_repeated_name_raises_in_a_fit():
    with pytest.raises(ValueError, match="already stored the statistic 'maximum'"):
        LearnedMaximum(names=("maximum", "maximum")).fit(TRAINING)


def test_a_users_name_that_the_fit_lacks_raises():
    fitted = LearnedMaximum(names=("maximum",)).fit(TRAINING)
    fitted.transform.names = ("minimum",)
    with pytest.raises(ValueError, match="stored no statistic 'minimum'"):
        fitted(REQUEST)


def test_a_subclass_cannot_overwrite_a_statistic_of_its_base():
    class Rescaled(RegressionPropagation):
        def solve(self, problem):
            problem.learn("scales", lambda: 1.0)
            return super().solve(problem)

    with pytest.raises(ValueError, match=r"another name to problem\.learn"):
        Rescaled().fit(TRAINING)
