"""A trainer's dict may hold Layers in lists and beside settings, as PaddleSeg's `losses` does."""

import paddle

from ppckpt.runtime.discovery import Discovery


def test_a_loss_with_weights_is_found_in_a_dict_of_lists():
    model, weighted = paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 1)
    losses = {"types": [paddle.nn.MSELoss(), weighted], "coef": [1, 0.4], "of": model}
    found = Discovery([model]).find({"losses": losses})
    assert found.stateful == ["losses[types][1]"]
    assert list(found.extras.values()) == [weighted]
